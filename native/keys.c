// From categorical values to the rows of a table. kernels/category_keys.py holds the reference of each function.
// All run on the calling thread, which is a loader beside the threads that compute.

#include <stdint.h>

typedef struct {
  uint64_t key;
  int64_t row;  // 0 marks a free slot.
} Slot;

// SplitMix64's finaliser.
static inline uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebu;
  return bits ^ (bits >> 31);
}

static inline uint64_t first_slot(uint64_t key, int64_t bits) { return (key * 0x9e3779b97f4a7c15u) >> (64 - bits); }

// 64-bit FNV-1a of each string.
void hash_strings(const int32_t* offsets, const uint8_t* bytes, int64_t count, uint64_t* keys,
    int64_t threads) {
  for (int64_t index = 0; index < count; index++) {
    uint64_t key = 0xcbf29ce484222325u;
    for (int32_t at = offsets[index]; at < offsets[index + 1]; at++) key = (key ^ bytes[at]) * 0x100000001b3u;
    keys[index] = key;
  }
}

// `slots` has 2^bits zeroed entries, more than `count`. Of equal keys, the first is found.
void index_keys(const uint64_t* keys, int64_t count, int64_t first_row, Slot* slots, int64_t bits,
    int64_t threads) {
  const uint64_t mask = ((uint64_t)1 << bits) - 1;
  for (int64_t index = 0; index < count; index++) {
    uint64_t at = first_slot(mix(keys[index]), bits);
    while (slots[at].row) at = (at + 1) & mask;
    slots[at] = (Slot){keys[index], first_row + index};
  }
}

void find_keys(const uint64_t* keys, int64_t count, const Slot* slots, int64_t bits, int64_t absent, int32_t* rows,
    int64_t threads) {
  const uint64_t mask = ((uint64_t)1 << bits) - 1;
  const int64_t ahead = 16;
  for (int64_t index = 0; index < count; index++) {
    if (index + ahead < count) __builtin_prefetch(slots + first_slot(mix(keys[index + ahead]), bits));
    uint64_t at = first_slot(mix(keys[index]), bits);
    while (slots[at].row && slots[at].key != keys[index]) at = (at + 1) & mask;
    rows[index] = (int32_t)(slots[at].row ? slots[at].row : absent);
  }
}

// Number the distinct `ids` in the order that they first occur, list them, and return how many there are.
// `slots` has 2^bits zeroed entries, more than `count`.
int deduplicate(const int64_t* ids, int64_t count, int32_t* slots, int64_t bits, int64_t* distinct, int64_t* inverse,
    int64_t threads) {
  const uint64_t mask = ((uint64_t)1 << bits) - 1;
  int32_t found = 0;
  for (int64_t index = 0; index < count; index++) {
    uint64_t at = first_slot(ids[index], bits);
    while (slots[at] && distinct[slots[at] - 1] != ids[index]) at = (at + 1) & mask;
    if (!slots[at]) {
      distinct[found] = ids[index];
      slots[at] = ++found;
    }
    inverse[index] = slots[at] - 1;
  }
  return found;
}

typedef struct {
  const int32_t *values, *entries;  // With entries, the values are places in those.
  int64_t entry_count;
} Column;

// Lays columns side by side, a tile at a time: a cache line's worth of columns, over rows that stay cached.
void interleave(const Column* columns, int64_t width, int64_t rows, int32_t* restrict matrix, int64_t threads) {
  const int64_t tile_rows = 256, tile_columns = 16;
  for (int64_t left = 0; left < width; left += tile_columns) {
    for (int64_t top = 0; top < rows; top += tile_rows) {
      const int64_t bottom = top + tile_rows < rows ? top + tile_rows : rows;
      for (int64_t at = left; at < width && at < left + tile_columns; at++) {
        const Column column = columns[at];
        for (int64_t row = top; row < bottom; row++) {
          const uint32_t value = column.values[row];
          matrix[row * width + at] = column.entries ? column.entries[value < column.entry_count ? value : 0] : value;
        }
      }
    }
  }
}

void hash_to_rows(const uint64_t* keys, int64_t count, uint64_t buckets, int64_t first_row, int32_t* rows,
    int64_t threads) {
  for (int64_t index = 0; index < count; index++) rows[index] = (int32_t)(first_row + mix(keys[index]) % buckets);
}

static inline int64_t bucket_of(uint64_t hash, int64_t first_bucket, int64_t buckets) {
  return 8 * (first_bucket + (int64_t)((hash >> 32) * buckets >> 32));
}

// A key may lie in either of two buckets of eight places. One that does not gets its low bits as its place.
void find_in_buckets(const uint64_t* keys, int64_t count, const uint64_t* held, int64_t first_bucket,
                     int64_t buckets, int64_t low_bits, int64_t* places, int64_t threads) {
  const int64_t ahead = 16;
#pragma omp parallel for num_threads(threads) if (count > 16384)
  for (int64_t index = 0; index < count; index++) {
    if (index + ahead < count) __builtin_prefetch(held + bucket_of(keys[index + ahead], first_bucket, buckets));
    const uint64_t key = keys[index], hashes[2] = {key, key * 0x9E3779B97F4A7C15u};
    int64_t place = 0;
    for (int choice = 0; choice < 2 && key && !place; choice++) {
      const int64_t first = bucket_of(hashes[choice], first_bucket, buckets);
      for (int64_t at = first; at < first + 8; at++) place |= held[at] == key ? at : 0;
    }
    places[index] = place ? place : (int64_t)(key & low_bits);
  }
}
