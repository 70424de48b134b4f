<?xml version="1.0" encoding="UTF-8"?>
<!-- Nothing is built. peers.py copies the jars of each profile to a folder of their own, which is that peer's classpath. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>asofdb</groupId>
  <artifactId>test-peers</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <profile>
      <id>flight-sql-jdbc</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.arrow</groupId>
          <artifactId>flight-sql-jdbc-driver</artifactId>
          <version>18.3.0</version>
          <!-- A user has only this jar, which holds all that it needs. -->
          <exclusions>
            <exclusion>
              <groupId>*</groupId>
              <artifactId>*</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
