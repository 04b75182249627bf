#include "bindings/paged_cache.h"
#include "kv_cache/block_transfer.h"
#include "kv_cache/tokens.h"

namespace corex {
namespace {

CacheTokensArgs check_tokens(Call& call, const Tensor& key, const Tensor& value,
                             const Tensor& key_cache, const Tensor& value_cache,
                             const OptionalTensor& key_scale, const OptionalTensor& value_scale) {
  CacheTokensArgs args{};
  args.key = call.floats("key", key, "T Hkv D");
  args.value = call.floats("value", value, "T Hkv D");
  args.key_cache = check_cache(call, key_cache, key_scale, true);
  args.value_cache = check_cache(call, value_cache, value_scale, false);
  return args;
}

void write_kv_op(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slots,
                 OptionalTensor key_scale, OptionalTensor value_scale) {
  Call call("write_kv", key);
  CacheTokensArgs args =
      check_tokens(call, key, value, key_cache, value_cache, key_scale, value_scale);
  call.writable("key_cache", args.key_cache.view);
  call.writable("value_cache", args.value_cache.view);
  args.places = call.integers("slots", slots, "T");
  call.check_range("slots", args.places, INT64_MIN, call["N"] * call["block"]);
  call.run([&](const auto& device) { write_kv(args, device); });
}

void gather_kv_op(Tensor key_cache, Tensor value_cache, Tensor blocks, Tensor key, Tensor value,
                  OptionalTensor key_scale, OptionalTensor value_scale) {
  Call call("gather_kv", key_cache);
  CacheTokensArgs args =
      check_tokens(call, key, value, key_cache, value_cache, key_scale, value_scale);
  call.writable("key", args.key);
  call.writable("value", args.value);
  args.places = call.integers("blocks", blocks, "M");
  const int64_t needed = ceil_div(call["T"], call["block"]);
  call.require(call["M"] >= needed, "blocks holds ", call["M"], " ids; expected at least ", needed,
               " for ", call["T"], " tokens in blocks of ", call["block"]);
  call.check_range("blocks", args.places.narrow(0, 0, needed), 0, call["N"]);
  call.run([&](const auto& device) { gather_kv(args, device); });
}

// Every layer is checked before the first is copied.
void run_transfer(Call& call, const std::vector<Tensor>& layers, const Tensor& blocks,
                  const Tensor& staging, const Tensor& error_flag, bool into_cache) {
  call.require(!layers.empty(), "layers is empty; expected at least one cache");
  call.define("L", layers.size());
  call.define("kv", 2);
  BlockTransferArgs args{};
  args.into_cache = into_cache;
  args.blocks = call.integers("blocks", blocks, "R");
  const View staged =
      call.checked("staging", staging, "R L kv P",
                   {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2, DType::u8});
  if (!into_cache) call.writable("staging", staged);
  args.error_flag =
      call.writable("error_flag", call.floats("error_flag", error_flag, "1", DType::i32));
  std::vector<View> caches;
  for (const Tensor& layer : layers) {
    const std::string name = "layers[" + std::to_string(caches.size()) + "]";
    caches.push_back(call.floats(name.c_str(), layer, "kv N P", staged.dtype));
    if (into_cache) call.writable(name.c_str(), caches.back());
  }
  call.run([&](const auto& device) {
    for (size_t layer = 0; layer < caches.size(); ++layer) {
      args.cache = caches[layer];
      args.staging = staged.narrow(1, layer, 1).swap(1, 2).swap(2, 3);
      transfer_blocks(args, device);
    }
  });
}

void pack_blocks_op(std::vector<Tensor> layers, Tensor blocks, Tensor staging, Tensor error_flag) {
  Call call("pack_blocks", layers.empty() ? staging : layers[0]);
  run_transfer(call, layers, blocks, staging, error_flag, false);
}

void scatter_blocks_op(Tensor staging, Tensor blocks, std::vector<Tensor> layers,
                       Tensor error_flag) {
  Call call("scatter_blocks", staging);
  run_transfer(call, layers, blocks, staging, error_flag, true);
}

}  // namespace

COREX_OP(write_kv,
         "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots, "
         "Tensor? key_scale=None, Tensor? value_scale=None) -> ()")
COREX_OP(gather_kv,
         "(Tensor key_cache, Tensor value_cache, Tensor blocks, Tensor(a!) key, Tensor(b!) value, "
         "Tensor? key_scale=None, Tensor? value_scale=None) -> ()")
COREX_OP(pack_blocks,
         "(Tensor[] layers, Tensor blocks, Tensor(a!) staging, Tensor(b!) error_flag) -> ()")
COREX_OP(scatter_blocks,
         "(Tensor staging, Tensor blocks, Tensor(a!)[] layers, Tensor(b!) error_flag) -> ()")

}  // namespace corex
