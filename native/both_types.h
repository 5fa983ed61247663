// Includes the file SOURCE once for each type of number. There, `real` is the type and NAMED gives a name its suffix.

#define real float
#define NAMED(name) name##_float32
#include SOURCE
#undef real
#undef NAMED
#define real double
#define NAMED(name) name##_float64
#include SOURCE
