// vector_kernels.h for one instruction set, under the name COREX_ISA_KERNELS.
#include "cpu/row_products.h"

namespace corex {
namespace {

void widen(const Row& given, float* to) {
  const Row from = given;
  int64_t i = 0;
  for (; from.stride == 1 && i + kLanes <= from.size; i += kLanes) {
    store(to + i, from.dtype == DType::f32 ? load(from.data + 4 * i)
                                           : decoded(load<Halves>(from.data + 2 * i), from.dtype));
  }
  for (; i < from.size; ++i) to[i] = from[i];
}

void narrow(const float* from, const Row& given) {
  const Row to = given;
  int64_t i = 0;
  for (; to.stride == 1 && i + kLanes <= to.size; i += kLanes) {
    if (to.dtype == DType::f32) {
      store(to.data + 4 * i, load(from + i));
    } else {
      store(to.data + 2 * i, encoded(load(from + i), to.dtype));
    }
  }
  for (; i < to.size; ++i) to.set(i, from[i]);
}

void prepare(const Row& x, DType type, float* to) {
  widen(x, to);
  for (int64_t i = x.size; i < whole_steps(x.size); ++i) to[i] = 0;
  if (type == DType::bf16) Bf16Reader::arrange(to, whole_steps(x.size));
}

void activate(float* gate, const float* up, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) store(gate + i, silus(load(gate + i)) * load(up + i));
}

void add_terms(float* total, const float* values, float weight, DType type, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(total + i, load(total + i) + rounded(load(values + i) * weight, type));
}

void add(float* x, const float* other, DType type, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(x + i, rounded(load(x + i) + load(other + i), type));
}

float squares(const float* x, int64_t size) {
  Floats sums{};
  for (int64_t i = 0; i < size; i += kLanes) sums = multiply_add(load(x + i), load(x + i), sums);
  return sum_of(sums);
}

void scale(const float* x, float factor, const float* weights, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, load(x + i) * factor * load(weights + i));
}

void convolve(const float* const* inputs, const float* weights, int64_t taps, int64_t size,
              DType type, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats sum{};
    for (int64_t tap = 0; tap < taps; ++tap)
      sum += load(weights + tap * size + i) * load(inputs[tap] + i);
    store(out + i, silus(rounded(sum, type)));
  }
}

// The output follows from the old state and k · q, so one pass gives both of a row's sums.
void step(const DeltaStep& given) {
  constexpr int kStateAhead = 4096;
  const DeltaStep job = given;
  Floats overlap{};
  for (int64_t i = 0; i < job.size; i += kLanes)
    overlap = multiply_add(load(job.key + i), load(job.query + i), overlap);
  const float key_on_query = sum_of(overlap);

  for (int64_t first = 0; first < job.rows; first += 4) {
    const float* rows = job.before + first * job.size;
    Floats on_key[4] = {}, on_query[4] = {};
    for (int64_t i = 0; i < job.size; i += kLanes) {
      COREX_WHOLLY_UNROLL
      for (int r = 0; r < 4; ++r) {
        const Floats state = load(rows + r * job.size + i);
        fetch(address_of(rows + r * job.size + i) + kStateAhead);
        on_key[r] = multiply_add(state, load(job.key + i), on_key[r]);
        on_query[r] = multiply_add(state, load(job.query + i), on_query[r]);
      }
    }
    const Four recalled = job.decay * sums_of(on_key[0], on_key[1], on_key[2], on_key[3]);
    const Four kept = job.decay * sums_of(on_query[0], on_query[1], on_query[2], on_query[3]);
    const Four deltas = job.beta * (load<Four>(job.values + first) - recalled);
    store(job.values + first, kept + deltas * key_on_query);
    for (int64_t i = 0; i < job.size; i += kLanes) {
      const Floats key = load(job.key + i);
      COREX_WHOLLY_UNROLL
      for (int r = 0; r < 4; ++r) {
        const Floats decayed = load(rows + r * job.size + i) * job.decay;
        store(job.after + (first + r) * job.size + i, multiply_add(key, all(deltas[r]), decayed));
      }
    }
  }
}

float weigh(float* scores, int64_t seen, int64_t size, float scale, RunningSoftmax& softmax) {
  Floats tops = all(softmax.top), totals{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Integers is_seen = lane_numbers() < static_cast<int32_t>(seen - i);
    const Floats scaled = is_seen ? load(scores + i) * scale : all(-INFINITY);
    tops = tops < scaled ? scaled : tops;
    store(scores + i, scaled);
  }
  float top = softmax.top;
  for (int lane = 0; lane < kLanes; ++lane) top = larger<float>(top, tops[lane]);
  const float base = top == -INFINITY ? 0.0f : top;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats weights = exponentials(load(scores + i) - base);
    totals += weights;
    store(scores + i, weights);
  }
  const float rescale = exponentials(all(softmax.top - base))[0];
  softmax = {top, softmax.total * rescale + sum_of(totals)};
  return rescale;
}

void add_values(const ValueSums& job) {
  constexpr int kRows = kLanes / 2;
  static_assert(ValueSums::kRowUnit % kRows == 0);
  for (int64_t column = 0; column < job.size; column += 2 * kLanes) {
    for (int64_t first = 0; first < job.rows; first += kRows) {
      float* out = job.out + first * job.size + column;
      const float* weights = job.weights + first * job.weight_pitch;
      Floats sums[2 * kRows];
      COREX_WHOLLY_UNROLL
      for (int i = 0; i < 2 * kRows; ++i)
        sums[i] = load(out + i / 2 * job.size + i % 2 * kLanes) * job.rescale[first + i / 2];
      for (int64_t k = 0; k < job.keys; ++k) {
        const float* values = job.values + k * job.size + column;
        COREX_WHOLLY_UNROLL
        for (int i = 0; i < 2 * kRows; ++i) {
          const Floats weight = all(weights[i / 2 * job.weight_pitch + k]);
          sums[i] = multiply_add(weight, load(values + i % 2 * kLanes), sums[i]);
        }
      }
      COREX_WHOLLY_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) store(out + i / 2 * job.size + i % 2 * kLanes, sums[i]);
    }
  }
}

}  // namespace

extern const VectorKernels COREX_ISA_KERNELS{widen,     narrow, prepare,   multiply, activate,
                                             add_terms, add,    squares,   scale,    convolve,
                                             step,      weigh,  add_values};

}  // namespace corex
