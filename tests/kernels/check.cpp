// Compares each instruction set with the portable one, which the Python tests compare with PyTorch, and each chunk
// size with one token at a time, bit for bit. An argument names the instruction set that must be this processor's best.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>

#include "instruction_sets.h"
#include "mailbox.h"
#include "scenes.h"

namespace {

int checks = 0, failures = 0;

void expect(bool holds, const std::string& what) {
  ++checks;
  if (!holds) ++failures, std::printf("FAILED: %s\n", what.c_str());
}

// `wide` has AVX-512's shapes in generic vectors, and runs the code for AMX on a scalar model of its instructions.
const std::vector<InstructionSet>& all_sets() {
  static const auto sets = [] {
    auto found = usable_sets();
#if defined(RELIGHT_HAS_wide)
    found.push_back({"wide", wide::kKernels});
    add_extension(found, "modelled_amx", wide::kKernels, wide::kUnitProducts);
    expect(found.back().name == "modelled_amx", "the first check of AMX");
#endif
    return found;
  }();
  return sets;
}

bool near(const Floats& got, const Floats& expected, float tolerance) {
  float largest = 0;
  for (float value : expected) largest = std::max(largest, std::fabs(value));
  return largest > 0 && std::equal(got.begin(), got.end(), expected.begin(), expected.end(),
                                   [&](float a, float b) { return std::fabs(a - b) <= tolerance * largest; });
}

template <class Play>
void compare(const std::string& what, int tokens, const Play& play, float tolerance = 1e-5f) {
  const bool multiplies = what.find("product") != what.npos || what.starts_with("experts");
  static ThreadPool alone(1), several(3);
  const Floats expected = play(Scene(portable::kKernels, alone, tokens, tokens));
  for (const auto& [name, kernels] : all_sets()) {
    if (name == "modelled_amx" && !multiplies) continue;
    const Floats one_by_one = play(Scene(kernels, alone, tokens, 1));
    expect(near(one_by_one, expected, tolerance), what + " on " + name);
    for (int chunk : {2, 3, 5, 7, 11, tokens}) {
      const Floats got = play(Scene(kernels, several, tokens, chunk));
      expect(std::memcmp(got.data(), one_by_one.data(), got.size() * sizeof(float)) == 0,
             what + " on " + name + " in chunks of " + std::to_string(chunk));
    }
  }
}

void check_products() {
  using enum Dtype;
  const float small_levels[] = {0, 1, 2, 3, 4, 6, 8, 16, 5, -1, -2, -3, -4, -6, -8, -16};
  const float large_levels[] = {-127, -99, -80, -61, -40, -33, -20, -9, 1, 14, 22, 37, 50, 71, 90, 127};
  const LookupTable small(small_levels), large(large_levels);
  std::vector<Encoding> encodings = {{kFloat32, 32}, {kFloat16, 16}, {kBfloat16, 16}, {kFloat8, 8, 48, kFloat32}};
  for (Arithmetic arithmetic : {Arithmetic::kFloats, Arithmetic::kIntegers}) {
    encodings.push_back({kInt4, 4, 32, kFloat16, Shift::kMidpoint, arithmetic});
    encodings.push_back({kInt4, 4, 64, kBfloat16, Shift::kZeros, arithmetic, true});
    encodings.push_back({kInt5, 5, 32, kFloat16, Shift::kMinimums, arithmetic});
    encodings.push_back({kInt6, 6, 16, kFloat32, Shift::kZeros, arithmetic});
    encodings.push_back({kInt8, 8, 32, kFloat16, Shift::kZeros, arithmetic});
    encodings.push_back({kInt4, 4, 32, kBfloat16, Shift::kMidpoint, arithmetic, false, &small});
    encodings.push_back({kInt4, 4, 16, kFloat16, Shift::kMidpoint, arithmetic, false, &large});
  }
  encodings.push_back({kInt4, 4, 48, kFloat16, Shift::kZeros, Arithmetic::kIntegers});
  encodings.push_back({kInt8, 8, 32, kFloat16, Shift::kZeros, Arithmetic::kInt16Inputs});
  encodings.push_back({kInt4, 4, 32, kFloat16, Shift::kMidpoint, Arithmetic::kMixedIntegers});
  encodings.push_back({kInt8, 8, 32, kFloat16, Shift::kMidpoint, Arithmetic::kMixedIntegers});
  encodings.push_back({kInt8, 8, 128, kFloat32, Shift::kMidpoint, Arithmetic::kMixedInt16});
  encodings.push_back({kInt16, 16, 64, kFloat32, Shift::kMidpoint, Arithmetic::kInt16});
  encodings.push_back({kInt12, 12, 256, kFloat32, Shift::kMidpoint, Arithmetic::kInt16});
  for (const Encoding& encoding : encodings) {
    for (int inputs : {3, 96, 301}) {
      if (is_mixed(encoding.arithmetic) && inputs % 32) continue;
      const auto name =
          " " + std::to_string(&encoding - encodings.data()) + " with " + std::to_string(inputs) + " inputs";
      compare("product" + name, 26, [&](Scene scene) { return scene.product(encoding, 71, inputs, false); });
      compare("gated product" + name, 14, [&](Scene scene) { return scene.product(encoding, 37, inputs, true); });
      compare("embedding" + name, 20, [&](Scene scene) { return scene.embedding(encoding, inputs); });
    }
    // A stretch of the panels ends inside a group of 48, and codes of 8 or 12 bits are unpacked in two stretches.
    if (encoding.group >= 128 || encoding.group == 48) {
      const int inputs = is_mixed(encoding.arithmetic) ? 1120 : 1100;
      compare("long product", 27, [&](Scene scene) { return scene.product(encoding, 17, inputs, false); });
    }
    compare("experts", 35, [&](Scene scene) { return scene.experts(encoding, 5, 2, 32, false); });
    compare("experts by sigmoids", 23, [&](Scene scene) { return scene.experts(encoding, 6, 2, 32, true); });
  }
  compare("adapters", 23, [&](Scene scene) { return scene.adapters(5, 2, 21); });
}

void check_the_rest() {
  using enum Dtype;
  for (auto [dtype, bits] : {std::pair{kFloat32, 32}, {kFloat16, 16}, {kBfloat16, 16}, {kFloat8, 8}}) {
    const auto name = "attention in " + std::to_string(bits) + " bits";
    compare(name, 270, [&](Scene scene) { return scene.attention(dtype, bits, 2, 2, 18, 0); });
    compare(name + " in a window", 50, [&](Scene scene) { return scene.attention(dtype, bits, 3, 1, 80, 20); });
    compare(name + " in chunks", 50, [&](Scene scene) { return scene.attention(dtype, bits, 2, 2, 18, 21); });
    compare("latent " + name, 200, [&](Scene scene) { return scene.latent_attention(dtype, bits, 18, 21, 0); });
    compare("sparse " + name, 60, [&](Scene scene) { return scene.latent_attention(dtype, bits, 3, 16, 20); });
  }
  for (int window : {0, 600}) {  // long enough for several threads to share a token's spans
    compare("long attention", 790, [&](Scene scene) { return scene.attention(kFloat16, 16, 2, 1, 2, window); });
  }
  // A number that differs in float32's last bit can round to the next code.
  const auto in_int16 = [](const std::string& what, int tokens, const auto& play) {
    compare("int16 attention" + what, tokens, play, 1e-4f);
  };
  in_int16("", 270, [](Scene scene) { return scene.attention(kInt16, 16, 2, 2, 18, 0); });
  in_int16(" in a window", 50, [](Scene scene) { return scene.attention(kInt16, 16, 7, 1, 80, 20); });
  in_int16(" in chunks", 50, [](Scene scene) { return scene.attention(kInt16, 16, 2, 2, 18, 21); });
  in_int16(" at length", 790, [](Scene scene) { return scene.attention(kInt16, 16, 2, 1, 2, 600); });
  for (int window : {0, 20}) {
    compare("images", 50, [&](Scene scene) { return scene.image_attention(kFloat32, window); });
    in_int16(" over images", 50, [&](Scene scene) { return scene.image_attention(kInt16, window); });
  }
  compare("encoder", 540, [&](Scene scene) { return scene.encoder(270, 2, 2, 18, 0, Pooling::kLast); });
  compare("local encoder", 202, [&](Scene scene) { return scene.encoder(101, 4, 2, 5, 9, Pooling::kMean); });
  compare("short encoder", 12, [&](Scene scene) { return scene.encoder(3, 1, 1, 32, 0, Pooling::kMax); });
  for (int width : {1, 16, 67}) compare("rowwise", 20, [&](Scene scene) { return scene.rowwise(width); });
  for (int width : {5, 531}) compare("convolution", 20, [&](Scene scene) { return scene.convolution(width, 3); });
  for (int dim : {5, 32}) compare("delta rule", 40, [&](Scene scene) { return scene.recur(2, dim, 37 - dim, false); });
  compare("Mamba 2", 40, [&](Scene scene) { return scene.recur(2, 10, 19, true); });
  for (int vocab : {9, 301}) compare("sampling", 60, [&](Scene scene) { return scene.sampling(vocab); });
}

// Plain writes from job to job, with pauses in which the workers fall asleep.
void check_pool() {
  for (int threads : {1, 2, 5, 70}) {
    ThreadPool pool(threads);
    Ints done(90), expected(90);
    for (int job = 0; job < 3000; ++job) {
      const int tasks = job * 7 % 89;
      pool.for_each(tasks, [&](int task, Scratch& scratch) { done[task] += *scratch.take<int>(job + 1) = 1; });
      for (int task = 0; task < tasks; ++task) ++expected[task];
      if (job % 7 == 0) pool.use_threads(job % 2 ? threads : job % 6);
      if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    expect(done == expected, "each task runs once");
  }
}

// The thread that takes one task stops until all others are done, those of its own run included.
void check_stalled_thread() {
  constexpr int kTasks = 200;
  for (int threads : {2, 8, 96}) {
    ThreadPool pool(threads);
    for (int stalled : {0, kTasks / 2, kTasks - 1}) {
      std::atomic<int> done = 0;
      pool.for_each(kTasks, [&](int task, Scratch&) {
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
        while (task == stalled && done < kTasks - 1 && std::chrono::steady_clock::now() < deadline) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        if (task == stalled) expect(done == kTasks - 1, "a stalled thread holds up only its own task");
        ++done;
      });
    }
  }
}

void check_a_wrong_extension_is_left_out() {
  std::vector<InstructionSet> sets;
  const auto wrong = [](ThreadPool& pool, const Step& step, Rows x, const Product& product, Rows out) {
    portable::kProducts.multiply(pool, step, x, product, out);
    out.row(step.tokens - 1)[out.width - 1] *= 1.000001f;
  };
  add_extension(sets, "right", portable::kKernels, portable::kProducts);
  const Attention wrong_attention = [](ThreadPool& pool, const Step& step, Rows queries, const KvLayer& cache,
                                       float scale, Window window, const float* sinks, Rows out) {
    portable::kProducts.int16_attention(pool, step, queries, cache, scale * 1.001f, window, sinks, out);
  };
  const auto [multiply, attention, compute] = portable::kProducts;
  add_extension(sets, "deliberately broken", portable::kKernels, {wrong, attention, compute});
  add_extension(sets, "deliberately broken", portable::kKernels, {multiply, wrong_attention, compute});
  expect(sets.size() == 1 && sets[0].name == "right", "only the right extension is used");
}

// Threads stand for ranks. One of them spins, and the others sleep at once.
void check_mailboxes() {
  constexpr int kRanks = 3, kWidth = 21, kMostTokens = 5, kFloats = kMostTokens * padded(kWidth);
  const std::size_t bytes = Mailbox::bytes(2, kFloats);
  Scratch scratch;
  char* memory = static_cast<char*>(std::memset(scratch.take<char>(kRanks * bytes), 0, kRanks * bytes));
  std::atomic<int> wrong = 0;
  const auto play = [&](int rank) {
    ThreadPool pool(1);
    std::vector<Mailbox> all;
    for (int each = 0; each < kRanks; ++each) all.emplace_back(memory + each * bytes, 2, kFloats, rank ? 0 : 50);
    Floats x(kFloats), sum(kFloats);
    for (int round = 0; round < 3000; ++round) {
      Step step{};
      step.tokens = 1 + round % kMostTokens;
      std::fill(x.begin(), x.end(), float(round * (rank + 1)));
      all[rank].post(pool, step, {x.data(), kWidth, false}, {});
      sum_posts(pool, step, {&all[0], &all[1], &all[2]}, {sum.data(), kWidth, false});
      wrong += sum[(step.tokens - 1) * padded(kWidth) + kWidth - 1] != float(6 * round);
    }
  };
  std::thread first(play, 0), second(play, 1);
  play(2), first.join(), second.join();
  expect(wrong == 0, "each rank gets each sum");
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) expect(usable_sets().front().name == arguments[1], "the choice of instruction set");
  check_products();
  check_the_rest();
  check_pool();
  check_stalled_thread();
  check_a_wrong_extension_is_left_out();
  check_mailboxes();
  for (const auto& [name, kernels] : all_sets()) std::printf("%s ", name.c_str());
  std::printf("- %d checks, %d failed\n", checks, failures);
  return failures > 0;
}
