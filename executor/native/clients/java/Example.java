import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.StringJoiner;
import slotgraph.Model;

/** Scores each line of JSON on standard input, with each export that it is given in turn. See ../README.md for how to run it. */
public class Example {
  public static void main(String[] folders) throws IOException {
    String[] lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines().toArray(String[]::new);
    for (String folder : folders) {
      try (Model model = new Model(Path.of(folder))) {
        for (float[] scores : model.score("[" + String.join(",", lines) + "]")) {
          StringJoiner line = new StringJoiner("\t");
          for (float score : scores) line.add(Float.toString(score));
          System.out.println(line);
        }
      }
    }
  }
}
