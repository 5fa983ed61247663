package org.flinkgpu.session;

import java.lang.ref.WeakReference;
import java.util.List;
import java.util.Map;
import java.util.WeakHashMap;
import java.util.regex.Pattern;

/**
 * Tells a Python client which of its persisted tables a plan or a running job still refers to.
 *
 * <p>Each spec holds a token for the tables that it names, and Java's collector does the rest.
 */
public final class TableUses {
  private static final Pattern GENERATION = Pattern.compile("\"generation\": ?\"([0-9a-f-]+)\"");
  private static final Map<String, WeakReference<String>> TOKENS = new WeakHashMap<>();

  private TableUses() {}

  static synchronized List<String> tokensFor(String planJson) {
    return GENERATION.matcher(planJson).results().map(found -> token(found.group(1))).toList();
  }

  /** The generations that may still be needed, with spaces between them. */
  public static synchronized String used() {
    return String.join(" ", TOKENS.keySet());
  }

  public static synchronized boolean isAnyUsed() {
    return !TOKENS.isEmpty();
  }

  private static String token(String generation) {
    WeakReference<String> known = TOKENS.get(generation);
    String token = known == null ? null : known.get();
    if (token == null) {
      TOKENS.put(token = generation, new WeakReference<>(generation));
    }
    return token;
  }
}
