// Runs a program, and has the operations that work on one token at a time.
#include "program.h"

#include <algorithm>

namespace snugfit {
namespace {

constexpr int64_t kTaskTokens = 4;

ALWAYS_INLINE void scale(const Context& c, const Scale& op, int64_t token) {
  const double growth = op.period ? op.growth * std::log1p(c.batch.positions[token] / op.period) : 0;
  const float factor = op.factor * (1 + growth), limit = op.limit;
  const int64_t width = op.from.width;
  for (int64_t run = 0; run < op.from.count; ++run) {
    const float* x = c.batch.at(token, op.from.at) + run * op.from.pitch;
    float* y = c.batch.at(token, op.to) + run * width;
    for (int64_t i = 0; i < width; ++i) y[i] = x[i] * factor;
    for (int64_t i = 0; limit && i < width; ++i) y[i] = std::clamp(y[i], -limit, limit);
    if (op.cap) c.isa.floats.soft_cap(y, width, op.cap);
  }
}

ALWAYS_INLINE void round_to(Dtype dtype, float* x, int64_t width) {
  if (dtype == Dtype::kBFloat16)
    for (int64_t i = 0; i < width; ++i) x[i] = from_bfloat16(to_bfloat16(x[i]));
  if (dtype == Dtype::kFloat16)
    for (int64_t i = 0; i < width; ++i) x[i] = from_half(to_half(x[i]));
}

ALWAYS_INLINE void add(const float* __restrict x, float factor, int64_t width, float* __restrict y) {
  for (int64_t i = 0; i < width; ++i) y[i] += x[i] * factor;
}

ALWAYS_INLINE void rotate(const Batch& batch, const Rotate& op, int64_t token) {
  const Table& table = batch.tables[op.table];
  float cos[kMaxHeadSize], sin[kMaxHeadSize];
  read_floats(table.dtype, table.cos, token * table.width, table.width, cos);
  read_floats(table.dtype, table.sin, token * table.width, table.width, sin);
  const int64_t pairs = op.pairs, shift = op.shift;
  const auto turn = [&](float& first, float& second, int64_t angle) {
    const float low = first, high = second;
    first = low * cos[angle] - high * sin[angle];
    second = high * cos[angle + shift] + low * sin[angle + shift];
  };
  for (int64_t head = 0; head < op.heads.count; ++head) {
    float* __restrict x = batch.at(token, op.heads.at) + head * op.heads.pitch;
    if (op.interleaved) {
      for (int64_t i = 0; i < pairs; ++i) turn(x[2 * i], x[2 * i + 1], i * op.step);
    } else {
      for (int64_t i = 0; i < pairs; ++i) turn(x[i], x[pairs + i], i);
    }
  }
}

ALWAYS_INLINE void combine(const Batch& batch, const Combine& op, int64_t token) {
  const float* choice = batch.at(token, op.choice);
  float* y = batch.at(token, op.to);
  std::fill_n(y, op.width, 0.0f);
  for (int64_t k = 0; k < op.top_k; ++k)
    if (choice[k] >= 0 && choice[k] < op.count)
      add(batch.at(token, op.from) + k * op.width, choice[op.top_k + k], op.width, y);
}

CLONED void run_on_token(const Context& c, const Operation& operation, int64_t token) {
  const Batch& batch = c.batch;
  const auto at = [&](int64_t col) { return batch.at(token, col); };
  switch (operation.kind) {
    case kLoad: {
      const Load& op = operation.as<Load>();
      return read_floats(batch.dtype, batch.input, token * op.width, op.width, at(op.to));
    }
    case kStore: {
      const Store& op = operation.as<Store>();
      return write_floats(batch.dtype, batch.output, token * op.width, op.width, at(op.from));
    }
    case kNormalize: {
      const auto& [x, to, norm] = operation.as<Normalize>();
      for (int64_t run = 0; run < x.count; ++run)
        c.isa.floats.normalize(norm, at(x.at) + run * x.pitch, x.width, at(to) + run * x.width);
      return;
    }
    case kActivate: {
      const auto& [gate, up, to, activation] = operation.as<Activate>();
      for (int64_t run = 0, col = 0; run < gate.count; ++run, col += gate.width) {
        const float* factors = up == kNone ? nullptr : at(up) + col;
        c.isa.floats.activate(activation, at(gate.at) + run * gate.pitch, factors, gate.width, at(to) + col);
      }
      return;
    }
    case kAdd: {
      const Add& op = operation.as<Add>();
      const float gate = op.gate == kNone ? 1 : 1 / (1 + std::exp(-*at(op.gate)));
      return add(at(op.from), op.factor * gate, op.width, at(op.to));
    }
    case kEmbed: return look_up(operation.as<Embed>().table, batch.ids[token], at(operation.as<Embed>().to));
    case kScale: return scale(c, operation.as<Scale>(), token);
    case kRound: return round_to(batch.dtype, at(operation.as<Round>().at), operation.as<Round>().width);
    case kRotate: return rotate(batch, operation.as<Rotate>(), token);
    case kAppend: return append(batch, operation.as<Append>(), token);
    case kRoute: return route(c, operation.as<Route>(), token);
    case kCombine: return combine(batch, operation.as<Combine>(), token);
    default: return;
  }
}

// Operations that follow each other share one job, and find the token's row in the cache.
int run_on_tokens(const Context& c, const Operation* first, const Operation* stop) {
  const int64_t step = std::clamp<int64_t>(c.tokens / (4 * c.team.size()), 1, kTaskTokens);
  return c.team.each(ceil_div(c.tokens, step), [&](int64_t task) {
    for (int64_t token = task * step; token < std::min((task + 1) * step, c.tokens); ++token)
      for (const Operation* op = first; op < stop; op = op->next()) run_on_token(c, *op, token);
    return 0;
  });
}

int project(const Context& c, const Project& op) {
  const auto* projections = reinterpret_cast<const Projection*>(&op + 1);
  std::vector<Product> products;
  products.reserve(op.count);
  for (const Projection* p = projections; p < projections + op.count; ++p)
    products.push_back(
        {p->w, p->bias, c.batch.columns(p->from), c.batch.columns(p->to), c.tokens, p->adds != 0, float(p->scale)});
  return matmul(c.team, c.isa, products.data(), op.count);
}

int select(const Batch& batch, const Select& op) {
  for (int64_t i = 0; i < batch.outputs; ++i)
    if (batch.wanted[i] != i) std::copy_n(batch.at(batch.wanted[i], 0), op.width, batch.at(i, 0));
  return 0;
}

int run_together(const Context& c, const Operation& op) {
  switch (op.kind) {
    case kProject: return project(c, op.as<Project>());
    case kAttend: return attend(c, op.as<Attend>());
    case kExperts: return run_experts(c, op.as<Experts>());
    case kPrefetch: return prefetch_experts(c, op.as<Prefetch>());
    case kConvolve: return convolve(c, op.as<Convolve>());
    case kDeltaRule: return apply_delta_rule(c, op.as<DeltaRule>());
    default: return select(c.batch, op.as<Select>());
  }
}

}  // namespace

int run_program(Team& team, const InstructionSet& isa, const Batch& batch, const Operation* op, const Operation* stop) {
  while (op < stop) {
    const Context c{team, isa, batch, op->selected ? batch.outputs : batch.tokens};
    const Operation* end = op->next();
    while (op->kind < kProject && end < stop && end->kind < kProject) end = end->next();
    if (const int fault = op->kind < kProject ? run_on_tokens(c, op, end) : run_together(c, *op)) return fault;
    op = end;
  }
  return 0;
}

bool well_formed(const Operation& op) {
  static constexpr int64_t kSizes[kKinds] = {
      sizeof(Load),    sizeof(Store),  sizeof(Embed),    sizeof(Normalize), sizeof(Scale),     sizeof(Round),
      sizeof(Add),     sizeof(Activate), sizeof(Rotate), sizeof(Append),    sizeof(Route),     sizeof(Combine),
      sizeof(Project), sizeof(Attend), sizeof(Experts), sizeof(Prefetch),
      sizeof(Convolve),  sizeof(DeltaRule), sizeof(Select)};
  if (op.kind < 0 || op.kind >= kKinds) return false;
  const int64_t more = op.kind == kProject ? op.as<Project>().count * sizeof(Projection) : 0;
  return op.nbytes == int64_t{sizeof op} + kSizes[op.kind] + more;
}

}  // namespace snugfit
