package org.flinkgpu.embedded;

import java.lang.management.ManagementFactory;
import javax.management.JMException;
import javax.management.ObjectName;

/** Runs what {@code jcmd} would, on this JVM. */
final class JvmCommands {
  private JvmCommands() {}

  static void run(String name, String... arguments) throws JMException {
    ManagementFactory.getPlatformMBeanServer()
        .invoke(
            new ObjectName("com.sun.management:type=DiagnosticCommand"),
            name,
            new Object[] {arguments},
            new String[] {String[].class.getName()});
  }
}
