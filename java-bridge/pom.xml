<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>org.flinkgpu</groupId>
    <artifactId>flink-gpu-parent</artifactId>
    <version>0.1.0</version>
  </parent>
  <artifactId>flink-gpu</artifactId>

  <build>
    <resources>
      <resource>
        <directory>src/main/resources</directory>
        <filtering>true</filtering>
      </resource>
      <resource>
        <directory>../flink_gpu/runtime</directory>
        <includes>
          <include>options.json</include>
        </includes>
        <targetPath>org/flinkgpu</targetPath>
      </resource>
    </resources>
  </build>
</project>
