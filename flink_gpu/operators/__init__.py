"""The primitives, sources and sinks: the only code that talks to the JVM."""
