import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.util.Properties;

/** Debezium embedded, for source_delay.py. It prints each event on a line. The arguments are settings, as KEY=VALUE. */
public class DebeziumEvents {
    public static void main(String[] arguments) {
        Properties settings = new Properties();
        for (String argument : arguments) {
            String[] parts = argument.split("=", 2);
            settings.setProperty(parts[0], parts[1]);
        }
        DebeziumEngine.create(Json.class)
                .using(settings)
                .notifying(event -> System.out.println(event.value()))
                .build()
                .run();
    }
}
