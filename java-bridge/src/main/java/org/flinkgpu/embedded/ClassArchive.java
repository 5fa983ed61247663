package org.flinkgpu.embedded;

import java.io.IOException;
import java.io.OutputStream;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import javax.management.JMException;
import javax.management.JMRuntimeException;

/**
 * Saves the classes that this JVM has loaded, so that the next one starts sooner. {@code
 * operators/class_archive.py} asks for that where there is no archive yet.
 */
final class ClassArchive {
  private static final String WANTED = System.getProperty("flink-gpu.class-archive");

  private static volatile boolean hasRunAJob;

  private ClassArchive() {}

  /** Before that, most of the classes that programs need are missing. */
  static void noteJob() {
    hasRunAJob = true;
  }

  /** Takes some seconds, so it is for the JVM's exit. */
  static void saveIfWanted() {
    if (WANTED == null || !hasRunAJob) {
      return;
    }
    Path unfinished = Path.of(WANTED + ".part");
    try {
      // It stays, so that no other JVM tries too, now or after a failure.
      Files.createFile(Path.of(WANTED + ".tried"));
      System.setOut(new PrintStream(OutputStream.nullOutputStream()));
      JvmCommands.run("vmCds", "dynamic_dump", '"' + unfinished.toString() + '"');
      Files.move(unfinished, Path.of(WANTED), StandardCopyOption.ATOMIC_MOVE);
    } catch (IOException | JMException | JMRuntimeException unavailable) {
      // Later programs start as this one did.
    }
  }
}
