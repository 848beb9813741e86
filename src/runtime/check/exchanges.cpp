#include "runtime/check/exchanges.h"

#include <cmath>
#include <numeric>
#include <set>

#include "runtime/check/device_rows.h"

namespace shoal::check {
namespace {

using ValueAt = std::function<float(int64_t row, int64_t column)>;

// -1, 0 or 1. Sums of these are exact in BF16.
float mark(int64_t owner, int64_t row, int64_t column) {
  return static_cast<float>(mix_bits(mix_bits(owner << 32 | row) + column) % 3) - 1;
}

// What an expert does here, and the weight of a choice. Sums of 32 products are exact in BF16 too.
float factor_of(int32_t slot, int64_t column) {
  return static_cast<float>(1 + mix_bits(int64_t{slot} << 32 | column) % 4);
}
float weight_of(int64_t choice) { return static_cast<float>(1 + mix_bits(choice) % 2); }

std::vector<float> table(int64_t rows, int64_t width, const ValueAt& value) {
  std::vector<float> values(rows * width);
  for (int64_t i = 0; i < rows * width; ++i) values[i] = value(i / width, i % width);
  return values;
}

class ExchangeChecks {
 public:
  ExchangeChecks(const MemoryPlan& plan, Device& device, const Peers& peers)
      : plan_(plan),
        layout_(plan.layout),
        hidden_(plan.model.hidden),
        expert_width_(plan.workload.moe.empty() ? hidden_ : plan.workload.moe[0].experts.hidden),
        device_(device),
        peers_(peers) {}

  conformance::Mismatches run() {
    if (layout_.attention_tp > 1) sums();
    // Past a few rows, a sum takes another way.
    for (const int64_t rows : {int64_t{1}, kRowsSummedEverywhere + 1}) {
      if (peers_.buffers().partial.data != nullptr) {
        for (const int64_t width : std::set{hidden_, expert_width_})
          gathered_ffn(uneven(rows, plan_.limits.tokens), width);
      }
      for (int lane = 0; layout_.exchange != ExpertExchange::kGather && lane < plan_.limits.lanes;
           ++lane) {
        const auto half = plan_.limits.lanes > 1 ? std::optional(lane) : std::nullopt;
        const auto tokens = uneven(rows, plan_.limits.tokens / plan_.limits.lanes);
        for (const bool decodes : {false, true}) dispatch(tokens, decodes, half);
      }
    }
    if (layout_.head_tp > 1 && layout_.is_last_stage()) head(uneven(1, plan_.limits.logit_rows));
    return std::move(found_);
  }

 private:
  std::vector<int64_t> uneven(int64_t rows, int64_t most) const {
    std::vector<int64_t> counts(layout_.attention_groups);
    for (int64_t group = 0; group < std::ssize(counts); ++group) {
      counts[group] = std::min(rows + group % 2, most);
    }
    return counts;
  }

  void expect(const std::string& what, const ConstActivations<2>& rows, const ValueAt& value) {
    const auto [count, width] = rows.shape;
    if (count == 0) return;
    conformance::compare(fmt::format("{} over {}", what, peers_.fabric()->description()),
                         {{"rows", read_rows(device_, rows), width}},
                         {{"rows", table(count, width, value), width}}, found_);
  }

  float own_input(int64_t row, int64_t column) const {
    return mark(layout_.attention_group(), row, column);
  }

  FfnRows own_rows(DeviceArrays& arrays, const std::vector<int64_t>& group_rows, int64_t in_width,
                   int64_t out_width) const {
    const int64_t rows = group_rows[layout_.attention_group()];
    const std::vector<float> in =
        table(rows, in_width, [&](int64_t row, int64_t column) { return own_input(row, column); });
    return {arrays.list(std::vector<StepToken>(rows)), arrays.repeated(rows, in_width, in),
            arrays.rows(rows, out_width)};
  }

  // Only each call's last row is seeded.
  void sums() {
    const std::vector<int64_t> counts = telling_row_counts(device_, plan_.limits.tokens);
    DeviceArrays arrays(device_);
    const Activations<2> values = arrays.rows(counts.back(), hidden_);
    const int64_t first_rank = layout_.rank - layout_.attention_rank();
    for (const int64_t rows : counts) {
      const Activations<2> last = values.rows(rows - 1, 1);
      write_rows(device_, last, table(1, hidden_, [&](int64_t, int64_t column) {
                   return mark(layout_.rank, rows, column);
                 }));
      peers_.comm(std::vector(layout_.attention_groups, rows), false)
          .sum_attention(values.rows(0, rows));
      expect(fmt::format("the sum of {} rows by {} ranks", rows, layout_.attention_tp), last,
             [&](int64_t, int64_t column) {
               float sum = 0;
               for (int64_t i = 0; i < layout_.attention_tp; ++i)
                 sum += mark(first_rank + i, rows, column);
               return sum;
             });
    }
  }

  // Each rank's part of the FFN multiplies the first `width` values of every group's rows by marks
  // of its own.
  void gathered_ffn(const std::vector<int64_t>& group_rows, int64_t width) {
    DeviceArrays arrays(device_);
    const FfnRows group = own_rows(arrays, group_rows, hidden_, width);
    Comm comm = peers_.comm(group_rows, false);
    for (const FfnTile& tile : comm.enter_ffn(Spread::kEveryRow, group)) {
      const std::vector<float> in = read_rows(device_, tile.in);
      write_rows(device_, tile.out, table(tile.count(), width, [&](int64_t row, int64_t column) {
                   return in[row * hidden_ + column] * mark(layout_.rank, 0, column);
                 }));
    }
    comm.leave_ffn(Spread::kEveryRow, group);
    const std::vector<float> factors = table(1, width, [&](int64_t, int64_t column) {
      float sum = 0;
      for (int64_t rank = 0; rank < layout_.ranks; ++rank) sum += mark(rank, 0, column);
      return sum;
    });
    expect(fmt::format("the gather and sum of {} groups' rows", group_rows.size()), group.out,
           [&](int64_t row, int64_t column) { return own_input(row, column) * factors[column]; });
  }

  void dispatch(const std::vector<int64_t>& group_rows, bool decodes, std::optional<int> half) {
    const std::string what =
        fmt::format("{}'s trip to the experts of {} ranks",
                    decodes ? "a decode step" : "a prefill step", layout_.ranks);
    const int64_t top_k = plan_.model.moe->top_k;
    DeviceArrays arrays(device_);
    const FfnRows group = own_rows(arrays, group_rows, expert_width_, expert_width_);
    Comm comm = peers_.comm(group_rows, decodes, half);
    for (const FfnTile& tile : comm.enter_ffn(Spread::kDispatch, group)) {
      // Half of the tokens have neighbouring slots, and so several on one rank and one node.
      std::vector<int32_t> slots(tile.count() * top_k);
      for (int64_t i = 0; i < std::ssize(slots); ++i) {
        const auto start = static_cast<int64_t>(mix_bits(layout_.rank << 32 | i / top_k) >> 8);
        const int64_t step = (layout_.rank + i / top_k) % 2 == 0 ? layout_.all_slots() / top_k : 1;
        slots[i] = static_cast<int32_t>((start + i % top_k * step) % layout_.all_slots());
      }
      const std::vector<float> weights =
          table(1, std::ssize(slots), [](int64_t, int64_t i) { return weight_of(i); });
      comm.dispatch(tile, {arrays.list(slots).data, {tile.count(), top_k}},
                    {arrays.list(weights).data, {tile.count(), top_k}});
      comm.serve([&](const RunExperts& op) { act_as_experts(op); });
      comm.combine({}, tile.out);
      const std::vector<float> in = read_rows(device_, tile.in);
      expect(what, tile.out, [&](int64_t row, int64_t column) {
        float factors = 0;
        for (int64_t i = row * top_k; i < (row + 1) * top_k; ++i)
          factors += weights[i] * factor_of(slots[i], column);
        return in[row * expert_width_ + column] * factors;
      });
      write_rows(device_, tile.out, in);
    }
    comm.leave_ffn(Spread::kDispatch, group);
    expect("the gather of a group's shares", group.out,
           [&](int64_t row, int64_t column) { return own_input(row, column); });
  }

  // A row that came to the wrong rank goes back as NaN.
  void act_as_experts(const RunExperts& work) {
    const auto slots = read_list(device_, work.slots.data, work.slots.shape[0]);
    const auto in_rows = read_list(device_, work.in_rows.data, work.slots.shape[0]);
    const int64_t messages = work.rounded.exist() ? work.rounded.codes.shape[0] : work.in.shape[0];
    for (int64_t i = 0; i < std::ssize(slots); ++i) {
      if (slots[i] == kNoSlot) continue;
      std::vector<float> row = input_of(work, std::clamp<int64_t>(in_rows[i], 0, messages - 1));
      for (int64_t column = 0; column < expert_width_; ++column)
        row[column] *= layout_.slots().holds(slots[i]) ? factor_of(slots[i], column) : NAN;
      write_rows(device_, {work.out.rows(i, 1).data, work.out.type, {1, expert_width_}}, row);
    }
  }

  std::vector<float> input_of(const RunExperts& work, int64_t message) {
    if (!work.rounded.exist()) return read_rows(device_, work.in.rows(message, 1));
    const auto codes = read_list(device_, work.rounded.codes[message].data, expert_width_);
    const auto scales =
        read_list(device_, work.rounded.scales[message].data, work.rounded.scales.shape[1]);
    return table(1, expert_width_, [&](int64_t, int64_t column) {
      return to_float(to_bf16(to_float(codes[column]) * scales[column / kFp8Block]));
    });
  }

  // A logit is its token's id plus one value of its row.
  void head(const std::vector<int64_t>& group_rows) {
    const int64_t vocab = plan_.model.vocab;
    DeviceArrays arrays(device_);
    const FfnRows group = own_rows(arrays, group_rows, hidden_, hidden_);
    const Activations<2> logits = arrays.rows(group.count(), vocab, DType::kF32);
    Comm comm = peers_.comm(group_rows, false);
    const auto [in, out] = comm.enter_head(group.in, logits.as<float>(), group_rows);
    const std::vector<float> values = read_rows(device_, in);
    const int64_t first = first_of_part(layout_.rank % layout_.head_tp, out.shape[1], vocab);
    write_rows(device_, out, table(out.shape[0], out.shape[1], [&](int64_t row, int64_t column) {
                 return static_cast<float>(first + column) +
                        values[row * hidden_ + (first + column) % hidden_];
               }));
    comm.leave_head(logits.as<float>(), group_rows);
    expect(fmt::format("the logits of {} ranks", layout_.head_tp), logits,
           [&](int64_t row, int64_t token) {
             return static_cast<float>(token) + own_input(row, token % hidden_);
           });
  }

  const MemoryPlan& plan_;
  const Layout& layout_;
  int64_t hidden_;
  int64_t expert_width_;  // Of the rows that routed experts take and give.
  Device& device_;
  const Peers& peers_;
  conformance::Mismatches found_;
};

}  // namespace

conformance::Mismatches check_exchanges(const MemoryPlan& plan, Device& device,
                                        const Peers& peers) {
  if (plan.layout.ranks == 1) return {};
  return ExchangeChecks(plan, device, peers).run();
}

}  // namespace shoal::check
