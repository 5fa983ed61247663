package org.flinkgpu.algorithms;

import java.io.UncheckedIOException;
import java.math.BigDecimal;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.function.Function;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Json;

/**
 * One setting of an algorithm.
 *
 * @param unset its default, as it is shown; null where the help says it, or it is required
 */
record Setting(String name, Kind kind, boolean isRequired, String unset, String help) {

  /** How SQL writes a value. A setting that {@code repeats} may be given several times. */
  enum Kind {
    INTEGER("a whole number", false, text -> Long.valueOf(text.strip())),
    NUMBER("a number", false, text -> new BigDecimal(text.strip()).doubleValue()),
    FLAG("true or false", false, Kind::flag),
    TEXT("text", false, text -> text),
    VALUE("a value of a column", false, text -> text),
    FOLDER("a folder", false, text -> text),
    TABLE("a persisted table's name", false, text -> text),
    MATRIX("rows of numbers, as [[1, 2], [3, 4]]", false, Kind::matrix),
    WIDTHS("whole numbers, with commas", false, Kind::widths),
    IDS("an id; repeat it for several", true, List::of),
    TABLES("a persisted table's name; repeat it for several", true, List::of),
    COLUMNS("columns, with commas", true, Kind::names),
    GROUPS("columns, with commas; repeat it for several", true, text -> List.of(names(text)));

    final String description;
    final boolean repeats;
    private final Function<String, Object> parser;

    Kind(String description, boolean repeats, Function<String, Object> parser) {
      this.description = description;
      this.repeats = repeats;
      this.parser = parser;
    }

    private static Object flag(String text) {
      if (!text.strip().matches("(?i)true|false")) {
        throw new IllegalArgumentException();
      }
      return Boolean.valueOf(text.strip());
    }

    private static Object matrix(String text) {
      if (!text.strip().matches("(?s)\\[.*]")) {
        throw new IllegalArgumentException();
      }
      return Json.parse(text);
    }

    private static List<Long> widths(String text) {
      return names(text).stream().map(Long::valueOf).toList();
    }

    /** As in SQL, backticks keep a name's commas and spaces. */
    private static List<String> names(String text) {
      return Arrays.stream(text.split(",(?=([^`]*`[^`]*`)*[^`]*$)"))
          .map(String::strip)
          .filter(name -> !name.isEmpty())
          .map(name -> name.replaceFirst("(?s)^`(.*)`$", "$1").replace("``", "`"))
          .toList();
    }
  }

  static Setting of(JsonNode declared) {
    return new Setting(
        declared.get("name").asText(),
        Kind.valueOf(declared.get("kind").asText().toUpperCase(Locale.ROOT)),
        declared.path("required").asBoolean(),
        declared.path("default").asText(null),
        declared.get("help").asText());
  }

  Object parse(String text) {
    try {
      return kind.parser.apply(text);
    } catch (IllegalArgumentException | UncheckedIOException invalid) {
      throw GpuException.usage(
          String.format("The setting %s is '%s', but must be %s.", name, text, kind.description));
    }
  }
}
