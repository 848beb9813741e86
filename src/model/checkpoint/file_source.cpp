#include "model/checkpoint/file_source.h"

#include <cstring>
#include <map>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "compute/ops/fabric.h"
#include "model/checkpoint/node_memory.h"

namespace shoal {
namespace {

Readers readers_of(const ReadOptions& options) {
  const Bootstrap* node = options.node;
  const int64_t ranks = node != nullptr ? node->ranks() : options.node_ranks;
  return {ceil_div(options.parallel_reads, ranks),
          node != nullptr ? node->rank() : options.node_rank, ranks};
}

}  // namespace

Piece cut(Piece whole, Range rows, Range row_bytes) {
  const StoredTensor& tensor = whole.tensor;
  const int64_t stride = tensor.bytes / tensor.shape[0];
  SHOAL_CHECK(
      rows.first + rows.count <= tensor.shape[0] && row_bytes.first + row_bytes.count <= stride,
      "a share lies outside {}", whole.name);
  whole.slice = {tensor.file, tensor.offset + rows.first * stride + row_bytes.first, rows.count,
                 row_bytes.count, stride};
  return whole;
}

FileSource::FileSource(ReadOptions options)
    : options_(std::move(options)), readers_(readers_of(options_)) {}

void FileSource::begin_reading(const std::vector<TensorUse>& uses) {
  weights_ = find_all(uses);
  std::vector<ReadAhead::Batch> batches;
  for (const StoredWeight& weight : weights_) {
    ReadAhead::Batch& batch = batches.emplace_back();
    for (const Piece& piece : weight.pieces) batch.push_back(piece.slice);
  }
  meet({});  // Under FUSE, opening a file drops it from the page cache.
  used_ = 0;
  reader_.emplace(std::move(batches), readers_);
}

MatrixSource FileSource::matrix(const TensorName& name, WeightFormat format) {
  if (std::exchange(unpaced_values_, unpaced_values_ + name.rows * name.columns) >=
      options_.pace_values) {
    meet({});
    unpaced_values_ = name.rows * name.columns;
  }
  const StoredWeight& weight = next_weight(name);
  return decode_matrix(name, weight, reader_->next(), format);
}

std::vector<float> FileSource::vector(const TensorName& name) {
  const StoredWeight& weight = next_weight(name);
  return decode_vector(name, weight, reader_->next()[0]);
}

HostTable FileSource::table(const TensorName& name) {
  const StoredWeight& weight = next_weight(name);
  reader_->next();
  SHOAL_CHECK(!options_.token_classes.empty(), "{} needs the tokens' classes", name.name);
  HostTable table{
      read_for_node(weight.pieces[0].tensor, sharers(), options_.node), {}, options_.token_classes};
  if (weight.pieces.size() == 1) {
    table.format = weight.share.format;
  } else {
    table.scales = read_for_node(weight.pieces[1].tensor, sharers(), options_.node);
  }
  return table;
}

// A rank that has started again shares no pages, so none can count on another to read a part.
void FileSource::read_table_over(const TensorName& name, const HostTable& table) {
  const StoredWeight& weight = next_weight(name);
  reader_->next();
  const std::array arrays{table.codes.get(), table.scales.get()};
  SHOAL_CHECK(weight.pieces.size() == (table.format ? 1 : 2));
  for (size_t piece = 0; piece < weight.pieces.size(); ++piece)
    read_part(weight.pieces[piece].tensor, {readers_.threads}, arrays[piece]);
}

void FileSource::end_reading() {
  reader_.reset();
  weights_ = std::vector<StoredWeight>();
}

// Each of the node's ranks samples a run of the tensors.
Fingerprint FileSource::fingerprint(const std::vector<TensorUse>& uses) {
  std::map<std::string, StoredTensor> tensors;
  for (StoredWeight& weight : find_all(uses)) {
    for (Piece& piece : weight.pieces)
      tensors.emplace(std::move(piece.name), std::move(piece.tensor));
  }
  Fingerprint fingerprint;
  std::vector<StoredTensor> own;
  for (const auto& [name, tensor] : tensors) {
    if (std::ssize(fingerprint.tensors) * sharers().ranks / std::ssize(tensors) == sharers().rank)
      own.push_back(tensor);
    fingerprint.tensors.push_back(name);
  }
  const std::vector<uint32_t> checksums = sampled_checksums(own, readers_.threads);
  std::string all;
  for (const std::string& part : meet({reinterpret_cast<const char*>(checksums.data()),
                                       checksums.size() * sizeof(uint32_t)})) {
    all += part;
  }
  SHOAL_CHECK(all.size() == tensors.size() * sizeof(uint32_t));
  fingerprint.checksums.resize(tensors.size());
  std::memcpy(fingerprint.checksums.data(), all.data(), all.size());
  return fingerprint;
}

std::vector<std::string> FileSource::meet(std::string mine) const {
  if (sharers().ranks == 1) return {std::move(mine)};
  return options_.node->all_gather(std::move(mine));
}

const StoredWeight& FileSource::next_weight(const TensorName& name) {
  SHOAL_CHECK(used_ < weights_.size() && weights_[used_].pieces[0].name.starts_with(name.name),
              "{} is asked for out of order", name.name);
  return weights_[used_++];
}

}  // namespace shoal
