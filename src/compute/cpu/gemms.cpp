// The ops that multiply by weights. Their input rows are staged as operands, a wave at a time.

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"
#include "compute/cpu/packing.h"
#include "compute/cpu/panel_loop.h"

namespace shoal::cpu {
namespace {

// Cuts each expert's rows, which end at `ends`, into batches, and runs them in waves of up to
// `wave_rows`.
template <class Run>
void for_each_wave(std::span<const int64_t> ends, int64_t wave_rows, const Run& run) {
  const int64_t batch_rows = std::min(kBatchRows, wave_rows);
  std::array<Batch, 256> batches;
  size_t count = 0;
  int64_t offset = 0;
  int64_t first = 0;
  for (int64_t expert = 0; expert < std::ssize(ends); ++expert) {
    while (const int64_t left = ends[expert] - first) {
      const int64_t rows = ceil_div(left, ceil_div(left, batch_rows));
      if (count == batches.size() || offset + rows > wave_rows) {
        run(Wave(batches.data(), count));
        count = 0;
        offset = 0;
      }
      batches[count++] = {expert, first, offset, rows};
      offset += rows;
      first += rows;
    }
  }
  if (count > 0) run(Wave(batches.data(), count));
}

// An op's input rows, staged for each format that they meet.
class Inputs {
 public:
  Inputs(const Context& context, int64_t columns, const InputFormats& formats)
      : context_(context), columns_(columns), formats_(formats) {
    SHOAL_CHECK(formats.size() <= std::ssize(context.scratch.inputs),
                "{} formats exceed the reserved workload", formats.size());
  }

  // `input(row)` gives the values of one of the op's rows.
  template <class Input>
  void stage(Wave wave, const Input& input) const {
    const int64_t rows = wave.back().offset + wave.back().rows;
    context_.pool.for_each_row(rows, columns_, [&](int64_t index, int /*worker*/) {
      const Batch& batch = *std::prev(std::ranges::upper_bound(wave, index, {}, &Batch::offset));
      const int64_t row = index - batch.offset;
      for (int64_t i = 0; i < formats_.size(); ++i) {
        context_.kernels.store_operands(input(batch.first + row), columns_, of(batch, formats_[i]),
                                        row, 0);
      }
    });
  }

  Operands of(const Batch& batch, WeightFormat weights) const {
    return batch.operands(context_.scratch.inputs[formats_.index_of(weights)], columns_, weights);
  }

 private:
  const Context& context_;
  int64_t columns_;
  InputFormats formats_;
};

// Copies one panel's sums to their columns. `output(row)` gives where a whole row starts.
template <class Output>
void write_sums(const float* sums, int64_t rows, const PanelMatrix& matrix, int64_t panel,
                const Output& output) {
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(sums + row * kPanelRows, matrix.rows_in(panel), output(row) + panel * kPanelRows);
  }
}

// `tapped(row)` gives a row's place in the taps, or -1 if it has no adapter.
template <class Input, class Output, class Tapped>
void run_ffns(const Context& context, const Ffns& weights, std::span<const int64_t> ends,
              const Input& input, const Output& output, const FfnTaps& taps, const Tapped& tapped) {
  const Kernels& kernels = context.kernels;
  const std::vector<PackedFfn>& ffns = static_cast<const PackedFfns&>(weights).ffns;
  const int64_t hidden = weights.shape().hidden;
  const int64_t width = weights.shape().width;
  const WeightFormat format = weights.shape().format_of(FfnPart::kDown);
  const Inputs inputs(context, hidden, InputFormats(weights.shape()));

  const auto gated = [&](const Batch& batch) {
    return batch.operands(context.scratch.gated, width, format);
  };

  const auto gate_and_up = [&](const Batch& batch, int64_t panel) {
    const PackedFfn& ffn = ffns[batch.expert];
    return std::array{Product{inputs.of(batch, ffn.gate.format), ffn.gate.panel(panel)},
                      Product{inputs.of(batch, ffn.up.format), ffn.up.panel(panel)}};
  };
  const auto join = [&](const Batch& batch, int64_t panel, float* sums) {
    const int64_t count = batch.rows * kPanelRows;
    const Operands out = gated(batch);
    const int64_t first = panel * kPanelRows;
    const int64_t columns = std::min(kPanelRows, width - first);
    const auto for_each_tapped = [&](const auto& visit) {
      for (int64_t row = 0; row < batch.rows && taps.exist(); ++row) {
        if (const int64_t at = tapped(batch.first + row); at >= 0)
          visit(sums + row * kPanelRows, at);
      }
    };
    for_each_tapped([&](float* gate, int64_t at) {
      const float* addends = taps.addends.as<float>()[at].data + first;
      kernels.blend(gate, 1, addends, 1, columns, gate);
      kernels.blend(gate + count, 1, addends + width, 1, columns, gate + count);
    });
    kernels.glu(sums, sums + count, weights.shape().glu, count, sums);
    for_each_tapped([&](const float* activated, int64_t at) {
      std::copy_n(activated, columns, taps.activated.as<float>()[at].data + first);
    });
    for (int64_t row = 0; row < batch.rows; ++row) {
      kernels.store_operands(sums + row * kPanelRows, kPanelRows, out, row, panel * kPanelRows);
    }
  };
  const auto down = [&](const Batch& batch, int64_t panel) {
    return std::array{Product{gated(batch), ffns[batch.expert].down.panel(panel)}};
  };
  const auto write = [&](const Batch& batch, int64_t panel, const float* sums) {
    write_sums(sums, batch.rows, ffns[batch.expert].down, panel,
               [&](int64_t row) { return output(batch.first + row); });
  };
  for_each_wave(ends, kWaveRows, [&](Wave wave) {
    inputs.stage(wave, input);
    for_each_panel(context, wave, ceil_div(width, kPanelRows), gate_and_up, join);
    for_each_panel(context, wave, ceil_div(hidden, kPanelRows), down, write);
  });
}

// out[token, head] = matrices[head] * in[token, head]. A head is small, so one task stages its own.
void multiply_heads(const Context& context, View<const float, 3> in,
                    std::span<const PanelMatrix> matrices, View<float, 3> out) {
  const int64_t batches = ceil_div(in.shape[0], kQueryRows);
  context.pool.for_each(in.shape[1] * batches, [&](int64_t index, int worker) {
    const WorkerScratch& scratch = context.scratch.workers[worker];
    const int64_t head = index / batches;
    const int64_t first = index % batches * kQueryRows;
    const PanelMatrix& matrix = matrices[head];
    const Operands operands{scratch.operands.data(), std::min(kQueryRows, in.shape[0] - first),
                            matrix.format};
    for (int64_t row = 0; row < operands.rows; ++row) {
      context.kernels.store_operands(in[first + row][head].data, matrix.columns, operands, row, 0);
    }
    for (int64_t panel = 0; panel < matrix.panels(); ++panel) {
      Panel weights = matrix.panel(panel);
      if (panel + 1 < matrix.panels()) {
        weights.next = matrix.panel_data(panel + 1);
      } else if (context.pool.share_goes_on(index, in.shape[1] * batches)) {
        weights.next = matrices[(index + 1) / batches].data;
      }
      context.kernels.multiply(operands, weights, scratch.sums.data(), kPanelRows);
      write_sums(scratch.sums.data(), operands.rows, matrix, panel,
                 [&](int64_t row) { return out[first + row][head].data; });
    }
  });
}

}  // namespace

void CpuOps::run(const Linear& op) {
  const Kernels& kernels = context_.kernels;
  const std::vector<PanelMatrix>& parts = static_cast<const PackedMatrix&>(*op.weight).parts;
  const auto [tokens, columns] = op.in.shape;
  const View<float, 2> out = op.out.as<float>();
  const Inputs inputs(context_, columns, InputFormats(op.weight->shape()));
  int64_t panels = 0;
  for (const PanelMatrix& part : parts) panels += part.panels();

  // Gives a panel's part and that part's first column, and makes `panel` count from the part.
  const auto find_part = [&](int64_t& panel) {
    const PanelMatrix* part = parts.data();
    int64_t first = 0;
    for (; panel >= part->panels(); ++part) {
      panel -= part->panels();
      first += part->rows;
    }
    return std::pair(part, first);
  };
  const auto product = [&](const Batch& batch, int64_t panel) {
    const PanelMatrix* part = find_part(panel).first;
    return std::array{Product{inputs.of(batch, part->format), part->panel(panel)}};
  };
  const auto write = [&](const Batch& batch, int64_t panel, const float* sums) {
    const auto [part, first] = find_part(panel);
    write_sums(sums, batch.rows, *part, panel,
               [&](int64_t row) { return out[batch.first + row].data + first; });
  };
  // The output head may get more rows than the scratch was sized for.
  const int64_t room = std::ssize(context_.scratch.inputs[0]) / round_up(columns, kBlockColumns);
  for_each_wave({&tokens, 1}, std::clamp<int64_t>(room, 1, kWaveRows), [&](Wave wave) {
    inputs.stage(wave, [&](int64_t t) { return op.in.as<float>()[t].data; });
    for_each_panel(context_, wave, panels, product, write);
  });

  if (op.bias.data == nullptr) return;
  context_.pool.for_each_row(tokens, out.shape[1], [&](int64_t t, int /*worker*/) {
    kernels.blend(out[t].data, 1, op.bias.data, 1, out.shape[1], out[t].data);
  });
}

void CpuOps::run(const FeedForward& op) {
  run_ffns(
      context_, *op.weights, {op.in.shape.data(), 1},
      [&](int64_t t) { return op.in.as<float>()[t].data; },
      [&](int64_t t) { return op.out.as<float>()[t].data; }, op.taps,
      [&](int64_t t) { return op.taps.adapters[t][0] != 0 ? t : -1; });
}

void CpuOps::run(const RunExperts& op) {
  const auto [tokens, top_k, hidden] = op.out.shape;
  const int64_t experts = op.weights->shape().count;
  const std::span<int64_t> choices = context_.scratch.expert_choices;
  SHOAL_CHECK(
      tokens * top_k <= std::ssize(choices) && experts <= std::ssize(context_.scratch.expert_ends),
      "{} tokens and {} experts exceed the reserved workload", tokens, experts);
  const std::span<int64_t> ends = context_.scratch.expert_ends.first(experts);

  // A counting sort of the choices, t * top_k + k, by expert.
  const auto for_each_choice = [&](const auto& visit) {
    for (int64_t choice = 0; choice < tokens * top_k; ++choice) {
      const int64_t expert = int64_t{op.slots.data[choice]} - op.first_slot;
      if (expert >= 0 && expert < experts) visit(choice, ends[expert]);
    }
  };
  std::ranges::fill(ends, 0);
  for_each_choice([](int64_t /*choice*/, int64_t& count) { ++count; });
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), int64_t{0});
  for_each_choice([&](int64_t choice, int64_t& end) { choices[end++] = choice; });

  run_ffns(
      context_, *op.weights, ends,
      [&](int64_t row) { return op.in.as<float>()[op.row_of(choices[row] / top_k)].data; },
      [&](int64_t row) { return op.out.as<float>().data + choices[row] * hidden; }, op.taps,
      [&](int64_t row) {
        return op.taps.adapters[choices[row] / top_k][0] != 0 ? choices[row] : -1;
      });
}

void CpuOps::run(const MlaAbsorb& op) {
  const auto& weights = static_cast<const PackedMlaUp&>(*op.weights);
  const View<const float, 3> query = op.query.as<float>();
  const View<float, 3> out = op.out.as<float>();
  multiply_heads(context_, query, weights.absorb, out);

  const auto [tokens, heads, width] = query.shape;
  const int64_t nope = weights.shape().nope;
  context_.pool.for_each_row(tokens, heads * (width - nope), [&](int64_t t, int /*worker*/) {
    for (int64_t head = 0; head < heads; ++head) {
      std::copy_n(query[t][head].data + nope, width - nope,
                  out[t][head].data + weights.shape().latent);
    }
  });
}

void CpuOps::run(const MlaValues& op) {
  multiply_heads(context_, op.in.as<float>(), static_cast<const PackedMlaUp&>(*op.weights).values,
                 op.out.as<float>());
}

}  // namespace shoal::cpu
