// Checks cached_attention's buffers and hands them to the kernel.

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "common/call.h"
#include "kv_cache/handlers.h"
#include "kv_cache/problem.h"

namespace jax_ops::kv_cache {
namespace {

// The kernel steps through the batch by strides, which spares it a division for each operand.
Strided ReadStrided(Call& call, std::string_view name, const ffi::AnyBuffer& buffer,
                    ffi::DataType dtype, std::initializer_list<int64_t> core) {
  const Operand operand = call.Input(name, buffer, dtype, core);
  Strided strided{operand.data};
  uint64_t stride = operand.elements * ffi::ByteWidth(dtype);
  for (int axis = 0; axis < call.batch().rank && call.ok(); ++axis) {
    if (!(operand.axes >> axis & 1)) continue;
    strided.strides[axis] = stride;
    stride *= call.batch().extents[axis];
  }
  return strided;
}

// A bias or a mask. An empty buffer stands for none.
Strided ReadScores(Call& call, std::string_view name, const ffi::AnyBuffer& buffer,
                   ffi::DataType dtype, const Problem& p, ScoreStrides& strides) {
  if (buffer.element_count() == 0) return {};
  const auto size = [&](int from_end, int64_t full) {
    return Extent(buffer, from_end) == 1 ? 1 : full;
  };
  const int64_t beams = size(4, p.beams), heads = size(3, p.heads);
  const int64_t rows = size(2, p.rows), slots = size(1, p.capacity);
  strides.slot = slots > 1;
  strides.row = rows > 1 ? slots : 0;
  strides.head = heads > 1 ? rows * slots : 0;
  strides.beam = beams > 1 ? heads * rows * slots : 0;
  return ReadStrided(call, name, buffer, dtype, {beams, heads, rows, slots});
}

void ReadSizes(Call& call, const ffi::AnyBuffer& out, const ffi::AnyBuffer& key, Problem& p) {
  p.beams = Extent(out, 4), p.rows = Extent(out, 3), p.heads = Extent(out, 2),
  p.dim = Extent(out, 1);
  p.stored = Extent(key, 4), p.capacity = Extent(key, 3), p.kv_heads = Extent(key, 2);
  call.Require(FoldLeadingAxes(out, 1) <= kLargestCount, "query", "has more than 2^29 vectors");
  call.Require(
      std::max(int64_t{p.stored} * p.capacity, int64_t{p.kv_heads} * p.dim) <= kLargestCount, "key",
      "has more than 2^29 slots in a source, or elements in a slot");
  call.Require(p.dim % 8 == 0 && p.dim <= kLargestDim, "query",
               "must have a head dim that is a multiple of 8 up to 256");
  call.Require(p.capacity > 0 && p.kv_heads > 0 && p.heads % p.kv_heads == 0 &&
                   (p.stored == 1 || p.stored == p.beams),
               "key", "has sizes that do not match the query's");
  p.query_dtype = call.FloatType("query", out, /*takes_float16=*/true);
  p.cache_dtype = call.FloatType("key", key, /*takes_float16=*/true);
  call.Require(p.query_dtype == p.cache_dtype || p.query_dtype == Dtype::kFloat32, "query",
               "and key have dtypes that no kernel covers");

  const Batch& batch = call.batch();
  call.Require(batch.rank <= kMostBatchAxes, "query", "is under too many vmaps");
  if (!call.ok()) return;
  p.batch_rank = batch.rank, p.sources = batch.size;
  std::copy_n(batch.extents, batch.rank, p.batch_sizes);
}

ffi::Error Handle(cudaStream_t stream, ffi::AnyBuffer query, ffi::AnyBuffer key,
                  ffi::AnyBuffer value, ffi::AnyBuffer table, ffi::AnyBuffer length,
                  ffi::AnyBuffer valid, ffi::AnyBuffer bias, ffi::AnyBuffer mask,
                  ffi::Result<ffi::AnyBuffer> out, ffi::ResultBufferR1<ffi::F32> workspace,
                  float scale, int32_t left, int32_t right) {
  if (out->element_count() == 0) return ffi::Error::Success();
  Call call("cached_attention", *out, 4);
  Problem p{.out = out->untyped_data(), .scale = scale};
  ReadSizes(call, *out, key, p);
  p.left = std::clamp(left, 0, p.capacity);
  p.right = std::clamp(right, 0, p.rows);

  const std::initializer_list<int64_t> stored{p.stored, p.capacity, p.kv_heads, p.dim};
  p.operands[kQuery] =
      ReadStrided(call, "query", query, out->element_type(), {p.beams, p.rows, p.heads, p.dim});
  p.operands[kKey] = ReadStrided(call, "key", key, key.element_type(), stored);
  p.operands[kValue] = ReadStrided(call, "value", value, key.element_type(), stored);
  p.operands[kTable] = ReadStrided(call, "table", table, ffi::S32, {p.beams, p.capacity});
  p.operands[kLength] = ReadStrided(call, "length", length, ffi::S32, {});
  p.operands[kValid] = ReadStrided(call, "valid", valid, ffi::PRED, {p.beams});
  p.operands[kBias] = ReadScores(call, "bias", bias, ffi::F32, p, p.bias);
  p.operands[kMask] = ReadScores(call, "mask", mask, ffi::PRED, p, p.mask);
  return call.Run(
      [&] { return Attend(p, {workspace->typed_data(), workspace->element_count()}, stream); });
}

}  // namespace
}  // namespace jax_ops::kv_cache

XLA_FFI_DEFINE_HANDLER_SYMBOL(CachedAttentionCuda, jax_ops::kv_cache::Handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<xla::ffi::AnyBuffer>()  // query
                                  .Arg<xla::ffi::AnyBuffer>()  // key
                                  .Arg<xla::ffi::AnyBuffer>()  // value
                                  .Arg<xla::ffi::AnyBuffer>()  // table
                                  .Arg<xla::ffi::AnyBuffer>()  // length
                                  .Arg<xla::ffi::AnyBuffer>()  // valid
                                  .Arg<xla::ffi::AnyBuffer>()  // bias
                                  .Arg<xla::ffi::AnyBuffer>()  // mask
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::BufferR1<xla::ffi::F32>>()
                                  .Attr<float>("scale")
                                  .Attr<int32_t>("left")
                                  .Attr<int32_t>("right"),
                              {xla::ffi::Traits::kCmdBufferCompatible});
