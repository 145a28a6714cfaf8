// Maps and checks a native model's file. Its layout is in executor/export/native/model_file.py.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <system_error>

#include "scoring/model.h"

namespace slotgraph {
namespace {

constexpr std::string_view kMagic = "slotgraph-native";
constexpr uint64_t kVersion = 1;
constexpr size_t kHeaderBytes = 64;

struct Header {
  char magic[16];
  uint64_t version, checksum, bytes;
};

// It follows the header, and is followed by each array's start and size.
struct Contents {
  uint64_t json_start, json_bytes, arrays;
};

struct Descriptor {
  int number;
  ~Descriptor() { if (number >= 0) close(number); }
};

[[noreturn]] void Fail(const std::string& what, const char* advice = "") {
  throw Failure(Failure::kBadModel, what + ": " + std::generic_category().message(errno) + advice);
}

// Returns a file with no name, which the system frees however the process ends.
int PrivateCopy(int source) {
  constexpr char kAdvice[] = "; set TMPDIR to a folder with room for one, or open the model in place";
  const char* folder = std::getenv("TMPDIR");
  std::string name = std::string(folder && *folder ? folder : "/tmp") + "/slotgraph-XXXXXX";
  Descriptor copy{mkostemp(name.data(), O_CLOEXEC)};
  if (copy.number < 0) Fail("cannot make a private copy", kAdvice);
  unlink(name.c_str());
  std::vector<char> block(1 << 18);
  for (ssize_t size; (size = read(source, block.data(), block.size()));) {
    if (size < 0 && errno != EINTR) Fail("cannot read it");
    for (ssize_t done = 0, more; done < size; done += std::max<ssize_t>(more, 0)) {
      if ((more = write(copy.number, block.data() + done, size - done)) < 0 && errno != EINTR) Fail("cannot make a private copy", kAdvice);
    }
  }
  return std::exchange(copy.number, -1);
}

}  // namespace

uint64_t Checksum(const char* data, size_t bytes) {
  uint64_t lanes[4] = {1, 2, 3, 4}, words[4];
  for (size_t at = 0; at + sizeof words <= bytes; at += sizeof words) {
    std::memcpy(words, data + at, sizeof words);
    for (int lane = 0; lane < 4; ++lane) lanes[lane] = (lanes[lane] ^ words[lane]) * 0x9E3779B97F4A7C15, lanes[lane] ^= lanes[lane] >> 29;
  }
  return Mix(Mix(Mix(Mix(lanes[0]) + lanes[1]) + lanes[2]) + lanes[3]);
}

std::shared_ptr<const Model> ReadModel(std::string_view content, std::shared_ptr<const void> owner, const Model* base, std::string* about) {
  Header header;
  Contents contents;
  if (content.size() < kHeaderBytes + sizeof contents || content.substr(0, kMagic.size()) != kMagic) {
    throw Failure(Failure::kBadModel, "it is not a native model; `slotgraph export --to native` makes one");
  }
  std::memcpy(&header, content.data(), sizeof header), std::memcpy(&contents, content.data() + kHeaderBytes, sizeof contents);
  if (header.version > kVersion) {
    throw Failure(Failure::kBadModel, "it has version " + std::to_string(header.version) + ", and this library reads up to " + std::to_string(kVersion) +
                                          "; use the library that was exported with it");
  }
  Expect(header.version && header.bytes == content.size() && content.size() % 32 == 0, "it has the wrong size");
  Expect(header.checksum == Checksum(content.data() + kHeaderBytes, content.size() - kHeaderBytes), "it does not match its checksum");
  const auto part = [&](uint64_t start, uint64_t bytes) {
    return Expect(start <= content.size() && bytes <= content.size() - start, "a part lies outside it"), content.substr(start, bytes);
  };
  Expect(contents.arrays < content.size(), "a part lies outside it");
  const std::string_view places = part(kHeaderBytes + sizeof contents, 16 * contents.arrays);
  std::vector<Blob> blobs;
  for (uint64_t at = 0, place[2]; at < contents.arrays; ++at) {
    std::memcpy(place, places.data() + at * sizeof place, sizeof place);
    blobs.push_back({part(place[0], place[1]).data(), place[1]});
  }
  const Description description(part(contents.json_start, contents.json_bytes), std::move(blobs));
  const Part root = description.root();
  const std::string follows = root("base").IfAny<std::string>().value_or("");
  if (!base && !follows.empty()) throw Failure(Failure::kBadModel, "it is a delta, which only has a meaning after its base");
  if (base && !follows.empty() && follows != base->identity) {
    throw Failure(Failure::kBadModel, "it is a delta for another base: it follows the model " + follows.substr(0, 12) + ", and this one is " + base->identity.substr(0, 12));
  }
  const auto model = std::make_shared<const Model>(root, std::move(owner), base);
  Expect(model->program && model->encoder, "it has no program");
  for (const Declared& output : model->program->outputs) Expect(output.is_batched && output.slot < 0, "an output is not a row of scores");
  *about = root("about").As<std::string>();
  return model;
}

std::shared_ptr<const Model> OpenModel(const std::string& path, bool in_place, const Model* base, std::string* about) try {
  struct stat status;
  const std::string name = !stat(path.c_str(), &status) && S_ISDIR(status.st_mode) ? path + "/model.slotgraph" : path;
  if (!stat(name.c_str(), &status) && !S_ISREG(status.st_mode)) throw Failure(Failure::kBadModel, "it is not a file");
  const Descriptor given{open(name.c_str(), O_RDONLY | O_CLOEXEC)};
  if (given.number < 0) Fail("cannot open " + name, "; `slotgraph export --to native` makes one");
  const Descriptor copy{in_place ? -1 : PrivateCopy(given.number)};
  const int file = in_place ? given.number : copy.number;
  if (fstat(file, &status)) Fail("cannot read it");
  const size_t bytes = status.st_size;
  Expect(bytes, "it is empty");
  void* const start = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) Fail("cannot map it");
  const std::shared_ptr<const void> mapping(start, [bytes](void* own) { munmap(own, bytes); });
  return ReadModel({static_cast<const char*>(start), bytes}, mapping, base, about);
} catch (const Failure& failure) {
  throw Failure(Failure::kBadModel, path + ": " + failure.what());
}

}  // namespace slotgraph
