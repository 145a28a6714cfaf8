package slotgraph;

import com.sun.jna.Library;
import com.sun.jna.Memory;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.function.Function;

/** Scores raw rows with a native export, through JNA. Any number of threads may use one. Rows are JSON: an object, or a list of them. */
public final class Model implements AutoCloseable {
  /** A refusal. Its status is a slotgraph_status of slotgraph.h, and its message names the row, the column and the cause. */
  public static final class Failure extends RuntimeException {
    private static final long serialVersionUID = 1;
    public final int status;

    Failure(int status, String message) {
      super(message);
      this.status = status;
    }
  }

  private interface Interface extends Library {
    int slotgraph_interface_version();
    Pointer slotgraph_open(String path, int flags, PointerByReference model);
    Pointer slotgraph_describe(Pointer model);
    Pointer slotgraph_score(Pointer model, Pointer rows);
    Pointer slotgraph_rank(Pointer model, Pointer context, Pointer candidates);
    Pointer slotgraph_update(Pointer model, String path);
    Pointer slotgraph_observe(Pointer model, Pointer events);
    void slotgraph_free(Pointer result);
    void slotgraph_close(Pointer model);
  }

  // The size of slotgraph_rows, and where the members of slotgraph_result lie.
  private static final int ROWS_BYTES = 56, TEXT = 8, ROWS = 16, WIDTH = 24, SCORES = 32;

  private final Interface library;
  private final ReentrantReadWriteLock closing = new ReentrantReadWriteLock();
  private Pointer model;

  /** Opens an export with the library that is in it. */
  public Model(Path folder) {
    this(folder, folder.resolve("lib").resolve(System.mapLibraryName("slotgraph")));
  }

  /** Opens an export with a library that you installed, so that no code is loaded from the model's folder. */
  public Model(Path folder, Path libraryFile) {
    library = Native.load(libraryFile.toAbsolutePath().toString(), Interface.class, Map.of(Library.OPTION_STRING_ENCODING, "UTF-8"));
    if (library.slotgraph_interface_version() != 1) throw new IllegalStateException(libraryFile + " has another interface than this class");
    PointerByReference opened = new PointerByReference();
    read(library.slotgraph_open(folder.toString(), 0, opened), Model::text);
    model = opened.getValue();
  }

  /** Returns each row's outputs, side by side. */
  public float[][] score(String rows) {
    try (Memory given = rows(rows)) {
      return call(open -> library.slotgraph_score(open, given), Model::scores);
    }
  }

  /** Scores candidates, in their order. Each gets the values that it leaves out from the context, whose work is done once. */
  public float[][] rank(String context, String candidates) {
    try (Memory shared = rows(context); Memory given = rows(candidates)) {
      return call(open -> library.slotgraph_rank(open, shared, given), Model::scores);
    }
  }

  /** Adds events to the counters and histories, and returns JSON that says how many were counted. */
  public String observe(String events) {
    try (Memory given = rows(events)) {
      return call(open -> library.slotgraph_observe(open, given), Model::text);
    }
  }

  /** Moves to a delta, or to another whole model. If this fails, the old version stays. */
  public void update(Path path) {
    call(open -> library.slotgraph_update(open, path.toString()), Model::text);
  }

  /** Returns JSON with the model's digest, columns, outputs and watermark. */
  public String describe() {
    return call(library::slotgraph_describe, Model::text);
  }

  /** Waits for the calls in progress, and frees the model. */
  @Override
  public void close() {
    closing.writeLock().lock();
    library.slotgraph_close(model);
    model = null;
    closing.writeLock().unlock();
  }

  private <T> T call(Function<Pointer, Pointer> function, Function<Pointer, T> reader) {
    closing.readLock().lock();
    try {
      return read(function.apply(model), reader);
    } finally {
      closing.readLock().unlock();
    }
  }

  private <T> T read(Pointer result, Function<Pointer, T> reader) {
    try {
      if (result.getInt(0) != 0) throw new Failure(result.getInt(0), text(result));
      return reader.apply(result);
    } finally {
      library.slotgraph_free(result);
    }
  }

  // Returns a slotgraph_rows, followed by its JSON.
  private static Memory rows(String json) {
    byte[] bytes = json.getBytes(StandardCharsets.UTF_8);
    Memory rows = new Memory(ROWS_BYTES + bytes.length + 1);
    rows.clear(ROWS_BYTES);
    rows.write(ROWS_BYTES, bytes, 0, bytes.length);
    rows.setLong(0, Pointer.nativeValue(rows) + ROWS_BYTES);
    rows.setLong(8, bytes.length);
    return rows;
  }

  private static String text(Pointer result) {
    return result.getPointer(TEXT).getString(0, "UTF-8");
  }

  private static float[][] scores(Pointer result) {
    int width = (int) result.getLong(WIDTH);
    float[][] scores = new float[(int) result.getLong(ROWS)][];
    for (int row = 0; row < scores.length; row++) scores[row] = result.getPointer(SCORES).getFloatArray(4L * row * width, width);
    return scores;
  }
}
