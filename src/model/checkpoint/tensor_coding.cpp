#include "model/checkpoint/tensor_coding.h"

namespace shoal {
namespace {

constexpr std::string_view kCompressed = "compressed-tensors";

// clang-format off
constexpr TensorCoding kCodings[] = {
    {"",             WeightFormat::kInt8,     ".weight",        "I8"},
    {"fp8",          WeightFormat::kBlockFp8, ".weight",        "F8_E4M3", ".weight_scale_inv"},
    {"fp8",          WeightFormat::kBlockFp8, ".weight",        "F8_E4M3", ".scale"},
    {"fp8",          WeightFormat::kTileFp8,  ".weight",        "F8_E4M3", ".scale"},
    {"fp8",          WeightFormat::kTileFp8,  ".weight",        "F8_E4M3", ".weight_scale_inv"},
    {"fp8",          WeightFormat::kMxfp4,    ".weight",        "I8",      ".scale"},
    {"fp8",          WeightFormat::kMxfp4,    ".weight",        "U8",      ".scale"},
    {.method = "fp8", .format = WeightFormat::kNvfp4, .element_type = "U8",
     .factor = ".weight_scale_2"},
    {"w4afp8",       WeightFormat::kBlockFp8, ".weight",        "F8_E4M3", ".weight_scale_inv"},
    {.method = "w4afp8", .format = WeightFormat::kInt4, .element_type = "I8",
     .scales = ".weight_scale_inv", .twos_complement = true},
    {"modelopt_fp8", WeightFormat::kBlockFp8, ".weight",        "F8_E4M3"},
    {.method = "modelopt_fp4", .format = WeightFormat::kNvfp4, .element_type = "U8",
     .factor = ".weight_scale_2"},
    {kCompressed,    WeightFormat::kInt8,     ".weight",        "I8"},
    {kCompressed,    WeightFormat::kBlockFp8, ".weight",        "F8_E4M3"},
    {kCompressed,    WeightFormat::kRowFp8,   ".weight",        "F8_E4M3"},
    {kCompressed,    WeightFormat::kInt4,     ".weight_packed", "I32"},
    {kCompressed,    WeightFormat::kMxfp4,    ".weight_packed", "U8"},
    {.method = kCompressed, .format = WeightFormat::kNvfp4, .codes = ".weight_packed",
     .element_type = "U8", .factor = ".weight_global_scale", .factor_divides = true},
};
// clang-format on

}  // namespace

std::vector<const TensorCoding*> codings_of(const Quantization& quantization) {
  std::vector<const TensorCoding*> codings;
  for (const TensorCoding& coding : kCodings) {
    const bool stored = coding.format == quantization.stored ||
                        coding.format == quantization.experts ||
                        coding.format == quantization.unconverted_format;
    // Some 8-bit checkpoints name no method.
    if (coding.method == quantization.method && (stored || coding.method.empty()))
      codings.push_back(&coding);
  }
  return codings;
}

}  // namespace shoal
