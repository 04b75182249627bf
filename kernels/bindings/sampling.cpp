#include "bindings/call.h"
#include "sampling/sample.h"

namespace corex {
namespace {

// Kernels step through these by pointer.
View table(Call& call, const char* name, const OptionalTensor& tensor, const char* shape,
           DType dtype = DType::i32) {
  if (!tensor) return {};
  const View view = call.checked(name, *tensor, shape, {dtype});
  call.require(view.stride[1] == 1 || view.size[1] <= 1 || view.size[0] == 0, name,
               " has a last stride of ", view.stride[1], "; expected 1");
  return view;
}

void require_together(const Call& call, const char* names, bool one, bool other) {
  call.require(one == other, names, " come together; got only one");
}

// What only the CPU can look at. A GPU gives a row that breaks these rules to no request.
void check_requests(const Call& call, const SampleArgs& a) {
  if (!call.on_cpu()) return;
  for (int b = 0; b < a.slots.size; ++b) {
    const int64_t rows = a.starts[b + 1] - a.starts[b];
    call.require(rows >= 0 && rows <= a.sampled.width, "starts gives request ", b, " ", rows,
                 " rows; expected 0 to max_drafts + 1 = ", a.sampled.width);
    if (a.slots[b] < 0) continue;
    const Settings& settings = *reinterpret_cast<const Settings*>(a.settings.row(a.slots[b]));
    const int32_t* ids = a.bias_ids.row(a.slots[b]);
    for (int i = 1; i < smaller(settings.biased, a.bias_ids.width); ++i) {
      call.require(ids[i - 1] < ids[i], "bias_ids holds ", ids[i], " after ", ids[i - 1],
                   "; expected ascending ids");
    }
  }
}

Integers integers(Call& call, const char* name, const OptionalTensor& tensor, const char* shape,
                  int64_t low, int64_t end) {
  const View view = call.integers(name, tensor, shape);
  call.check_range(name, view, low, end);
  return Integers::of(view);
}

void define_vocabulary(Call& call, int64_t tokens) {
  call.require(tokens >= 1 && tokens <= kMostTokens, "vocabulary is ", tokens, "; expected 1 to ",
               kMostTokens);
  call.define("V", tokens);
}

// The ops share these runs of arguments. R and V are defined by then.
#define BATCH_PARAMETERS                                                                       \
  Tensor settings, Tensor slots, Tensor positions, OptionalTensor indices, int64_t max_drafts, \
      OptionalTensor starts, OptionalTensor token_ids
#define BATCH_ARGUMENTS settings, slots, positions, indices, max_drafts, starts, token_ids
#define BATCH_SCHEMA                                                                          \
  "Tensor settings, Tensor slots, Tensor positions, Tensor? indices=None, int max_drafts=0, " \
  "Tensor? starts=None, Tensor? token_ids=None, "

void take_batch(Call& call, SampleArgs& a, BATCH_PARAMETERS) {
  const int64_t rows = call["R"], tokens = call["V"];
  call.define("fields", sizeof(Settings) / sizeof(int32_t));
  call.define("V/32", ceil_div(tokens, 32));
  a.settings = a.settings.of(table(call, "settings", settings, "S fields"));
  call.require(call["S"] > 0, "settings has no rows; expected one for each slot");

  a.slots = integers(call, "slots", slots, starts ? "B" : "R", -1, call["S"]);
  const int64_t requests = a.slots.size;
  call.require(requests <= rows && (requests > 0 || rows == 0), "slots holds ", requests,
               " requests; expected ", smaller<int64_t>(rows, 1), " to R=", rows);
  call.define("B+1", requests + 1);
  a.starts = integers(call, "starts", starts, "B+1", 0, rows + 1);
  a.positions = integers(call, "positions", positions, indices ? "N" : "R", 0, INT32_MAX);
  a.token_ids = integers(call, "token_ids", token_ids, indices ? "N" : "R", INT32_MIN, INT32_MAX);
  a.indices = integers(call, "indices", indices, "R", 0, a.positions.size);

  call.require(max_drafts >= 0 && max_drafts < INT32_MAX, "max_drafts is ", max_drafts,
               "; expected 0 or more");
  call.require(max_drafts == 0 || (starts && token_ids), "max_drafts is ", max_drafts,
               ", which needs starts and token_ids");
  call.define("max_drafts", max_drafts);
  a.sampled.width = static_cast<int32_t>(max_drafts + 1);
}

#define EDIT_PARAMETERS                                                                         \
  OptionalTensor bitmask, OptionalTensor mask_rows, OptionalTensor counts, OptionalTensor seen, \
      OptionalTensor prompt_bits, OptionalTensor allowed, OptionalTensor bias_ids,              \
      OptionalTensor bias, OptionalTensor stops, OptionalTensor word_tokens,                    \
      OptionalTensor word_starts, OptionalTensor history
#define EDIT_ARGUMENTS                                                                        \
  bitmask, mask_rows, counts, seen, prompt_bits, allowed, bias_ids, bias, stops, word_tokens, \
      word_starts, history
#define SCHEMA_BEFORE_SEEN "Tensor? bitmask=None, Tensor? mask_rows=None, Tensor? counts=None, "
#define SCHEMA_AFTER_SEEN                                                                      \
  "Tensor? prompt_bits=None, Tensor? allowed=None, Tensor? bias_ids=None, Tensor? bias=None, " \
  "Tensor? stops=None, Tensor? word_tokens=None, Tensor? word_starts=None, Tensor? history=None, "

// An op that draws also marks its tokens.
void take_seen(Call& call, SampleArgs& a, const OptionalTensor& seen) {
  const View view = table(call, "seen", seen, "S V/32");
  a.seen = a.seen.of(a.offered.width > 0 ? view : call.writable("seen", view));
}

void take_edits(Call& call, SampleArgs& a, EDIT_PARAMETERS) {
  call.require(bitmask || !mask_rows, "mask_rows needs a bitmask");
  a.bitmask = a.bitmask.of(table(call, "bitmask", bitmask, mask_rows ? "M V/32" : "R V/32"));
  a.mask_rows = integers(call, "mask_rows", mask_rows, "R", -1, a.bitmask.rows);
  require_together(call, "counts and seen", counts.has_value(), seen.has_value());
  a.counts = a.counts.of(table(call, "counts", counts, "S V"));
  take_seen(call, a, seen);
  a.prompt_bits = a.prompt_bits.of(table(call, "prompt_bits", prompt_bits, "S V/32"));
  a.allowed = a.allowed.of(table(call, "allowed", allowed, "S allowed"));
  require_together(call, "bias_ids and bias", bias_ids.has_value(), bias.has_value());
  a.bias_ids = a.bias_ids.of(table(call, "bias_ids", bias_ids, "S biased"));
  a.bias = a.bias.of(table(call, "bias", bias, "S biased", DType::f32));
  a.stops = a.stops.of(table(call, "stops", stops, "S stops"));
  require_together(call, "word_tokens and word_starts", word_tokens.has_value(),
                   word_starts.has_value());
  call.require(history || !word_tokens, "word_tokens needs a history");
  a.word_tokens = a.word_tokens.of(table(call, "word_tokens", word_tokens, "S L"));
  a.word_starts = a.word_starts.of(table(call, "word_starts", word_starts, "S words+1"));
  a.history = a.history.of(table(call, "history", history, "S length"));
}

void take_drafts(Call& call, SampleArgs& a, const OptionalTensor& draft_logits,
                 const OptionalTensor& rates) {
  a.draft_logits = call.floats("draft_logits", draft_logits, "S max_drafts Vd");
  a.rates = call.floats("rates", rates, "max_drafts").row();
}

using Tokens = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Tokens allocate_tokens(const Call& call, SampleArgs& a) {
  const int64_t requests = a.slots.size;
  const Call::Output sampled = call.output(DType::i64, {requests, a.sampled.width});
  const Call::Output num_sampled = call.output(DType::i32, {requests});
  const Call::Output num_rejected = call.output(DType::i32, {requests});
  const Call::Output row_tokens = call.output(DType::i64, {a.rows()});
  a.sampled = a.sampled.of(sampled.view);
  a.num_sampled = reinterpret_cast<int32_t*>(num_sampled.view.data);
  a.num_rejected = reinterpret_cast<int32_t*>(num_rejected.view.data);
  a.row_tokens = reinterpret_cast<int64_t*>(row_tokens.view.data);
  return {sampled.tensor, num_sampled.tensor, num_rejected.tensor, row_tokens.tensor};
}

Tokens sample_op(Tensor logits, BATCH_PARAMETERS, OptionalTensor draft_logits, OptionalTensor rates,
                 EDIT_PARAMETERS, OptionalTensor processed, bool static_inputs) {
  Call call("sample", logits);
  SampleArgs a{};
  a.logits = call.floats("logits", logits, "R V");
  call.require(call["V"] >= 1 && call["V"] <= kMostTokens, "logits has ", call["V"],
               " tokens a row; expected 1 to ", kMostTokens);
  take_batch(call, a, BATCH_ARGUMENTS);
  take_drafts(call, a, draft_logits, rates);
  take_edits(call, a, EDIT_ARGUMENTS);
  a.processed = a.processed.of(
      call.writable("processed", table(call, "processed", processed, "R V", DType::f32)));
  a.static_inputs = static_inputs;
  check_requests(call, a);
  const Tokens tokens = allocate_tokens(call, a);
  call.run([&](const auto& device) { sample(a, device); });
  return tokens;
}

Tensor offer_tokens_op(Tensor logits, int64_t first_token, int64_t vocabulary, int64_t count,
                       BATCH_PARAMETERS, EDIT_PARAMETERS, bool static_inputs) {
  Call call("offer_tokens", logits);
  SampleArgs a{};
  a.logits = call.floats("logits", logits, "R Vp");
  define_vocabulary(call, vocabulary);
  call.require(first_token >= 0 && first_token < vocabulary && first_token % 32 == 0,
               "first_token is ", first_token, "; expected a multiple of 32 below V=", vocabulary);
  call.require(call["Vp"] >= 1 && call["Vp"] <= vocabulary - first_token, "logits has ", call["Vp"],
               " tokens a row; expected 1 to V - first_token = ", vocabulary - first_token);
  call.require(count >= 1 && count <= kMostListed, "count is ", count, "; expected 1 to ",
               kMostListed);
  a.first_token = static_cast<int32_t>(first_token), a.most_offered = static_cast<int32_t>(count);
  const Call::Output offered = call.output(DType::f32, {a.rows(), count, 2});
  a.offered = a.offered.of(offered.view);
  take_batch(call, a, BATCH_ARGUMENTS);
  take_edits(call, a, EDIT_ARGUMENTS);
  a.static_inputs = static_inputs;
  check_requests(call, a);
  call.run([&](const auto& device) { sample(a, device); });
  return offered.tensor;
}

Tokens sample_offers_op(Tensor offers, int64_t vocabulary, BATCH_PARAMETERS,
                        OptionalTensor draft_logits, OptionalTensor rates, OptionalTensor seen,
                        bool static_inputs) {
  Call call("sample_offers", offers);
  SampleArgs a{};
  call.define("pair", 2);
  a.offers = call.floats("offers", offers, "P R count pair", DType::f32);
  const int64_t count = call["P"] * call["count"];
  call.require(count >= 1 && count <= kMostListed, "offers holds ", count,
               " for a row; expected 1 to ", kMostListed);
  define_vocabulary(call, vocabulary);
  a.logits.size[0] = call["R"], a.logits.size[1] = vocabulary;
  a.most_offered = static_cast<int32_t>(call["count"]);
  take_batch(call, a, BATCH_ARGUMENTS);
  take_drafts(call, a, draft_logits, rates);
  take_seen(call, a, seen);
  a.static_inputs = static_inputs;
  check_requests(call, a);
  const Tokens tokens = allocate_tokens(call, a);
  call.run([&](const auto& device) { sample_offers(a, device); });
  return tokens;
}

}  // namespace

COREX_OP(
    sample,
    "(Tensor logits, " BATCH_SCHEMA
    "Tensor? draft_logits=None, Tensor? rates=None, " SCHEMA_BEFORE_SEEN
    "Tensor(s!)? seen=None, " SCHEMA_AFTER_SEEN
    "Tensor(p!)? processed=None, bool static_inputs=False) -> (Tensor, Tensor, Tensor, Tensor)")
COREX_OP(
    offer_tokens,
    "(Tensor logits, int first_token, int vocabulary, int count, " BATCH_SCHEMA SCHEMA_BEFORE_SEEN
    "Tensor? seen=None, " SCHEMA_AFTER_SEEN "bool static_inputs=False) -> Tensor")
COREX_OP(sample_offers,
         "(Tensor offers, int vocabulary, " BATCH_SCHEMA
         "Tensor? draft_logits=None, Tensor? rates=None, "
         "Tensor(s!)? seen=None, bool static_inputs=False) -> (Tensor, Tensor, Tensor, Tensor)")

}  // namespace corex
