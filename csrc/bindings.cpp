// The Python face of the kernels; _kernels.pyi describes it. Python owns every buffer and keeps it alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "instruction_sets.h"
#include "mailbox.h"
#include "program.h"

namespace nb = nanobind;
using namespace relight;

namespace {

template <class T, int Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<const std::uint8_t>;
using Ints = Array<const std::int32_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

const Kernels& kernels_named(const std::string& instruction_set) {
  for (const auto& [name, kernels] : usable_sets()) {
    if (name == instruction_set) return kernels;
  }
  throw std::invalid_argument("this processor can't run the instruction set " + instruction_set);
}

struct Cpu {
  Cpu(const std::string& instruction_set, int threads) : kernels(kernels_named(instruction_set)), pool(threads) {}

  const Kernels& kernels;
  ThreadPool pool;
};

// A product's bands, which may be replaced between steps without recording the program again.
struct Bands {
  std::vector<Band> list;
};

void* address(const Bytes& bytes) { return const_cast<std::uint8_t*>(bytes.data()); }

// An empty array stands for none.
template <class T>
const T* optional(const Bytes& bytes) {
  return bytes.size() ? static_cast<const T*>(address(bytes)) : nullptr;
}

void bind_layouts(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float8", Dtype::kFloat8)
      .value("int4", Dtype::kInt4)
      .value("int5", Dtype::kInt5)
      .value("int6", Dtype::kInt6)
      .value("int8", Dtype::kInt8)
      .value("int12", Dtype::kInt12)
      .value("int16", Dtype::kInt16);
  nb::enum_<Shift>(module, "Shift")
      .value("midpoint", Shift::kMidpoint)
      .value("zeros", Shift::kZeros)
      .value("minimums", Shift::kMinimums);
  nb::enum_<Arithmetic>(module, "Arithmetic")
      .value("floats", Arithmetic::kFloats)
      .value("integers", Arithmetic::kIntegers)
      .value("mixed_integers", Arithmetic::kMixedIntegers)
      .value("int16", Arithmetic::kInt16)
      .value("mixed_int16", Arithmetic::kMixedInt16)
      .value("int16_inputs", Arithmetic::kInt16Inputs);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("tanh", Activation::kTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("squared_relu", Activation::kSquaredRelu)
      .value("gelu", Activation::kGelu)
      .value("relu", Activation::kRelu);
  nb::enum_<Lookup>(module, "Lookup")
      .value("token", Lookup::kToken)
      .value("position", Lookup::kPosition)
      .value("type", Lookup::kType);
  nb::enum_<Pooling>(module, "Pooling")
      .value("cls", Pooling::kFirst)
      .value("lasttoken", Pooling::kLast)
      .value("max", Pooling::kMax)
      .value("mean", Pooling::kMean)
      .value("mean_sqrt_len_tokens", Pooling::kMeanSqrtLength)
      .value("weightedmean", Pooling::kWeightedMean);
  nb::class_<Rows>(module, "Rows")
      .def("__init__", [](Rows* self, Array<float, 2> data, int width, bool logit_rows_only, int copies) {
        if (data.shape(1) != std::size_t(padded(width)))
          throw std::invalid_argument("rows must be padded to whole vectors");
        new (self) Rows{data.data(), width, logit_rows_only, copies};
      });
  nb::class_<LookupTable>(module, "LookupTable").def("__init__", [](LookupTable* self, std::vector<float> levels) {
    if (levels.size() != LookupTable::kLevels) throw std::invalid_argument("a lookup table has 16 levels");
    new (self) LookupTable(levels.data());
  });
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, Bytes data, Dtype dtype, int panels, int inputs, int group, Dtype scales, Shift shift,
              Arithmetic arithmetic, Bytes order) {
             new (self) Matrix{address(data),
                               dtype,
                               panels,
                               inputs,
                               group,
                               scales,
                               shift,
                               arithmetic,
                               data.size() / panels,
                               optional<std::int32_t>(order)};
           })
      .def("look_up_in", [](Matrix& self, const LookupTable& table) { self.table = &table; });
  nb::class_<Band>(module, "Band")
      .def("__init__", [](Band* self, Matrix matrix, int group, int x_column, int out_column, int outputs, float scale,
                          Bytes bias) {
        new (self) Band{matrix, group, x_column, out_column, outputs, scale, optional<float>(bias)};
      });
  nb::class_<Bands>(module, "Bands")
      .def(nb::init<std::vector<Band>>())
      .def("replace", [](Bands& self, std::vector<Band> list) { self.list = std::move(list); });
  nb::class_<Grouping>(module, "Grouping").def("__init__", [](Grouping* self, Array<std::int32_t> memory, int groups) {
    new (self) Grouping{memory.data(), memory.data() + groups + 1, groups};
  });
  nb::class_<Norm>(module, "Norm").def("__init__", [](Norm* self, Bytes weight, Bytes bias, float eps) {
    new (self) Norm{optional<float>(weight), optional<float>(bias), eps};
  });
  nb::class_<KvLayer>(module, "KvLayer")
      .def("__init__", [](KvLayer* self, Bytes data, Dtype dtype, std::size_t block_stride, int block_size,
                          int kv_heads, int head_dim, int group) {
        new (self) KvLayer{address(data), dtype, block_stride, block_size, kv_heads, head_dim, group};
      });
  nb::class_<StateLayer>(module, "StateLayer")
      .def("__init__", [](StateLayer* self, Bytes data, std::size_t block_stride, int group) {
        new (self) StateLayer{static_cast<float*>(address(data)), block_stride, group};
      });
  nb::class_<Heads>(module, "Heads").def(nb::init<Rows, int, int, int, int, Norm, Rows, bool>());
  nb::class_<Window>(module, "Window").def(nb::init<int, bool, bool>());
  nb::class_<LatentLayer>(module, "LatentLayer")
      .def("__init__", [](LatentLayer* self, Bytes data, Dtype dtype, std::size_t block_stride, int block_size,
                          int rank, int rotary_dim, int index_dim, int group) {
        new (self) LatentLayer{address(data), dtype, block_stride, block_size, rank, rotary_dim, index_dim, group};
      });
  nb::class_<Recurrence>(module, "Recurrence")
      .def("__init__", [](Recurrence* self, std::vector<Rows> in, Bytes rates, Bytes pause_biases, int key_dim,
                          int value_dim, int first_head, int group, bool rates_are_logs, Bytes skips) {
        new (self) Recurrence{in.at(0),
                              in.at(1),
                              in.at(2),
                              in.at(3),
                              in.at(4),
                              optional<float>(rates),
                              optional<float>(pause_biases),
                              key_dim,
                              value_dim,
                              first_head,
                              group,
                              rates_are_logs,
                              optional<float>(skips)};
      });
  nb::class_<Router>(module, "Router")
      .def("__init__", [](Router* self, bool sigmoid, bool normalize, int groups, int chosen_groups, float scale,
                          Bytes biases, Bytes scales, int first) {
        new (self) Router{
            sigmoid, normalize, groups, chosen_groups, scale, optional<float>(biases), optional<float>(scales), first};
      });
  nb::class_<Filter>(module, "Filter").def("__init__", [](Filter* self, Bytes weights, Bytes bias, int taps) {
    if (taps < 1 || taps > kMostTaps) throw std::invalid_argument("a convolution has too many taps");
    new (self) Filter{optional<float>(weights), optional<float>(bias), taps};
  });
}

// Appends a call of one kernel, with everything but the step bound.
template <auto Kernel, class... Arguments>
void record(Program& program, Cpu& cpu, Arguments... arguments) {
  program.append([=, &cpu](const Step& step) { (cpu.kernels.*Kernel)(cpu.pool, step, arguments...); });
}

void replay(const Program& program, const Ints& token_ids, const Ints& positions, const Ints& slots,
            const Ints& adapters, const Ints& token_starts, const Ints& table_starts, const Ints& block_tables,
            const Ints& logit_rows, const Ints& token_types, const Ints& pool_starts, const Ints& coordinates,
            const Ints& horizons, const Array<std::int64_t>& progress) {
  program.replay({int(token_ids.size()), int(token_starts.size()) - 1, int(logit_rows.size()), token_ids.data(),
                  positions.data(), slots.data(), adapters.data(), token_starts.data(), table_starts.data(),
                  block_tables.data(), logit_rows.data(), token_types.data(), pool_starts.data(),
                  coordinates.size() ? coordinates.data() : nullptr, horizons.size() ? horizons.data() : nullptr},
                 progress.data());
}

void record_product(Program& program, Cpu& cpu, Rows x, const Bands& bands, Grouping grouping, Activation activation,
                    bool gated, bool adds, Rows out) {
  const Product product{nullptr, 0, grouping, activation, gated, adds};
  program.append([=, &cpu, &bands](const Step& step) {
    Product now = product;
    now.bands = bands.list.data(), now.band_count = int(bands.list.size());
    cpu.kernels.products.multiply(cpu.pool, step, x, now, out);
  });
}

// The operations that reach other ranks. Python keeps the mailboxes alive.
void bind_collectives(nb::module_& module, nb::class_<Program>& program) {
  using Mailboxes = std::vector<Mailbox*>;
  nb::class_<Mailbox>(module, "Mailbox")
      .def("__init__",
           [](Mailbox* self, Array<std::uint8_t> memory, int slots, std::size_t slot_floats, int spin_microseconds) {
             new (self) Mailbox(memory.data(), slots, slot_floats, spin_microseconds);
           })
      .def_static("bytes", Mailbox::bytes);
  program
      .def(
          "post",
          [](Program& self, Cpu& cpu, Mailbox& to, Rows x, std::optional<Rows> added) {
            self.append([=, &cpu, &to](const Step& step) { to.post(cpu.pool, step, x, added.value_or(Rows{})); });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("sum_posts",
           [](Program& self, Cpu& cpu, Mailboxes from, Rows out) {
             self.append([=, &cpu](const Step& step) { sum_posts(cpu.pool, step, from, out); }, true);
           })
      .def(
          "join_posts",
          [](Program& self, Cpu& cpu, Mailboxes from, std::vector<int> widths, std::optional<Rows> out) {
            self.append([=, &cpu](const Step& step) { join_posts(cpu.pool, step, from, widths, out.value_or(Rows{})); },
                        true);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("call", [](Program& self, Cpu&, nb::callable collective, Rows rows) {
        self.append(
            [=](const Step& step) {
              nb::gil_scoped_acquire locked;
              collective(rows.count(step));
            },
            true);
      });
}

void bind_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  bind_collectives(module, program);
  program.def(nb::init<>())
      .def("embed", record<&Kernels::embed, Matrix, Lookup, int, int, Rows>)
      .def(
          "embed_by_adapter",
          [](Program& self, Cpu& cpu, const Bands& tables, Lookup by, int first, int count, Rows out) {
            self.append([=, &cpu, &tables](const Step& step) {
              cpu.kernels.embed_by_adapter(cpu.pool, step, tables.list.data(), int(tables.list.size()), by, first,
                                           count, out);
            });
          },
          nb::keep_alive<1, 3>())
      .def("norm", [](Program& self, Cpu& cpu, Rows x, Norm how,
                      Rows out) { record<&Kernels::norm>(self, cpu, x, Rows{}, how, out, Rows{}); })
      .def("add_norm", record<&Kernels::norm, Rows, Rows, Norm, Rows, Rows>)
      .def("scale", [](Program& self, Cpu& cpu, Rows x, float factor, Bytes factors,
                       Rows out) { record<&Kernels::scale>(self, cpu, x, factor, optional<float>(factors), out); })
      .def("clamp", record<&Kernels::clamp, Rows, float, float, Rows>)
      .def("add", record<&Kernels::add, Rows, Rows, Rows>)
      .def("join", record<&Kernels::join, Rows, Rows, Rows>)
      .def("multiply_elements", record<&Kernels::multiply_elements, Rows, Rows, Activation, Rows>)
      .def("multiply", record_product, nb::keep_alive<1, 4>())
      .def("activate", record<&Kernels::activate, Rows, Activation, bool, Rows>)
      .def("route", record<&Kernels::route, Rows, Router, Rows, Grouping>)
      .def("mix", record<&Kernels::mix, Rows, Rows, Rows>)
      .def("group_by_adapter", record<&Kernels::group_by_adapter, bool, Grouping>)
      .def("split_by_adapter", record<&Kernels::split_by_adapter, Rows, Grouping, Grouping>)
      .def("select_logit_rows", record<&Kernels::select_logit_rows, Rows, Rows>)
      .def("rotary_angles",
           [](Program& self, Cpu& cpu, Array<const float> frequencies, Bytes axes, float magnitude, float growth,
              int period, int lead, Rows out) {
             record<&Kernels::rotary_angles>(self, cpu, frequencies.data(), optional<std::int32_t>(axes), magnitude,
                                             growth, period, lead, out);
           })
      .def("prepare_heads", record<&Kernels::prepare_heads, Heads, Rows>)
      .def("write_kv", record<&Kernels::write_kv, Heads, Heads, KvLayer>)
      .def("convolve", record<&Kernels::convolve, Rows, Filter, Activation, StateLayer, Rows>)
      .def("recur", record<&Kernels::recur, Recurrence, StateLayer, Rows>)
      .def("attention",
           [](Program& self, Cpu& cpu, Rows queries, KvLayer cache, float scale, Window window, Bytes sinks, Rows out) {
             self.append([=, &cpu, own_sinks = optional<float>(sinks)](const Step& step) {
               cpu.kernels.attention_over(cache)(cpu.pool, step, queries, cache, scale, window, own_sinks, out);
             });
           })
      .def("encoder_attention",
           [](Program& self, Cpu& cpu, Heads queries, Heads keys, Heads values, float scale, int radius, Bytes biases,
              int longest, Rows out) {
             const EncoderAttention how{queries, keys, values, scale, radius, optional<float>(biases), longest};
             record<&Kernels::encoder_attention>(self, cpu, how, out);
           })
      .def("pool_rows", record<&Kernels::pool_rows, Rows, Pooling, Rows>)
      .def("write_latent", record<&Kernels::write_latent, Rows, Rows, Rows, LatentLayer>)
      .def("select_positions", record<&Kernels::select_positions, Rows, Rows, LatentLayer, Rows>)
      .def(
          "latent_attention",
          [](Program& self, Cpu& cpu, Rows queries, Rows rotated, LatentLayer cache, float scale,
             std::optional<Rows> selected, Rows out) {
            record<&Kernels::latent_attention>(self, cpu, queries, rotated, cache, scale, selected.value_or(Rows{}),
                                               out);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("interrupt", &Program::interrupt)
      .def("replay", replay, Unlocked());
}

using SamplingRow = std::tuple<int, float, int, double, float, std::uint64_t, double, double, double, Ints, Ints, Ints,
                               Array<const float>, Bytes>;

std::vector<std::int32_t> sample(Cpu& cpu, Rows logits, const std::vector<SamplingRow>& rows) {
  std::vector<Sampling> settings;
  for (const auto& [row, temperature, top_k, top_p, min_p, key, repetition, frequency, presence, seen, counts, biased,
                    biases, allowed] : rows) {
    settings.push_back({row, temperature, top_k, top_p, min_p, key, repetition, frequency, presence, seen.data(),
                        counts.data(), int(seen.size()), biased.data(), biases.data(), int(biased.size()),
                        allowed.data(), int(allowed.size())});
  }
  std::vector<std::int32_t> token_ids(rows.size());
  cpu.kernels.sample(cpu.pool, logits, settings.data(), int(settings.size()), token_ids.data());
  return token_ids;
}

using Scores = std::tuple<std::int32_t, std::vector<std::int32_t>, std::vector<float>>;

std::vector<Scores> score(Cpu& cpu, Rows logits, const std::vector<std::tuple<int, int, int>>& rows) {
  std::vector<Scores> results(rows.size());
  std::vector<Scoring> wanted;
  for (const auto& [row, token_id, top] : rows) {
    auto& [rank, top_ids, logprobs] = results[wanted.size()];
    top_ids.resize(std::min(top, logits.width));
    logprobs.resize(top_ids.size() + 1);
    wanted.push_back({row, token_id, int(top_ids.size()), logprobs.data(), top_ids.data(), &rank});
  }
  cpu.kernels.score(cpu.pool, logits, wanted.data(), int(wanted.size()));
  return results;
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // an engine's objects live until its process exits
  module.attr("LANES") = kLanes;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& entry : usable_sets()) names.push_back(entry.name);
    return names;
  });
  bind_layouts(module);
  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int>())
      .def("use_threads", [](Cpu& cpu, int threads) { cpu.pool.use_threads(threads); })
      .def("add_copies",
           [](Cpu& cpu, const Bytes& first, std::vector<std::size_t> offsets) {
             cpu.pool.copies().add(first.data(), first.size(), std::move(offsets));
           })
      .def("time_tasks", [](Cpu& cpu) { cpu.pool.time_tasks(); })
      .def("take_timings", [](Cpu& cpu) { return cpu.pool.take_timings(); })
      .def(
          "pack",
          [](Cpu& cpu, const Matrix& matrix, int first_row, const Bytes& values, Dtype dtype, int rows,
             const Bytes& scales, const Bytes& shifts) {
            const Slab slab{values.data(), dtype, rows, optional<float>(scales), optional<float>(shifts)};
            cpu.kernels.pack(cpu.pool, matrix, first_row, slab);
          },
          Unlocked())
      .def("sample", sample, Unlocked())
      .def("score", score, Unlocked())
      .def(
          "read",
          [](Cpu& cpu, const Bytes& memory) {
            return cpu.kernels.read_memory(cpu.pool, static_cast<char*>(address(memory)), memory.size());
          },
          Unlocked())
      .def(
          "compute", [](Cpu& cpu, Arithmetic kind) { return cpu.kernels.products.compute(cpu.pool, kind); },
          Unlocked());
  bind_program(module);
}
