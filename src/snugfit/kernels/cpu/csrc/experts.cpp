// A mixture of experts: routing, and the chosen experts' products with the tokens grouped by expert.
// Each result has its own place until they are summed, so the order in which experts are computed changes nothing.
#include <algorithm>
#include <numeric>

#include "expert_cache.h"
#include "program.h"

namespace snugfit {
namespace {

// The indices of the `k` largest, largest first, and the earlier of two equals first. A NaN leaves them valid.
void choose(const float* scores, int64_t count, int64_t k, float* chosen) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t place = std::min(i, k);
    for (; place && scores[i] > scores[int64_t(chosen[place - 1])]; --place)
      if (place < k) chosen[place] = chosen[place - 1];
    if (place < k) chosen[place] = i;
  }
}

void keep_best_groups(const Route& op, float* scores) {
  const int64_t size = op.count / op.groups;
  float sums[kMaxGroups] = {}, kept[kMaxGroups], best[2];
  for (int64_t group = 0; group < op.groups; ++group) {
    const float* own = scores + group * size;
    choose(own, size, 2, best);
    sums[group] = own[int64_t(best[0])] + own[int64_t(best[1])];
  }
  choose(sums, op.groups, op.kept_groups, kept);
  for (int64_t group = 0; group < op.groups; ++group)
    if (!std::count(kept, kept + op.kept_groups, float(group))) std::fill_n(scores + group * size, size, -INFINITY);
}

class Mixture {
 public:
  // Sorts the tokens' choices by expert.
  Mixture(const Context& c, const Experts& op) : c_(c), op_(op), starts_(op.count + 1) {
    const int64_t hidden = op.second->rows;
    const auto each_choice = [&](auto visit) {
      for (int64_t token = 0; token < c.tokens; ++token)
        for (int64_t k = 0; k < op.top_k; ++k)
          if (const float id = c.batch.at(token, op.choice)[k]; id >= 0 && id < op.count) visit(int64_t(id), token, k);
    };
    each_choice([&](int64_t expert, int64_t, int64_t) { ++starts_[expert + 1]; });
    for (int64_t expert = 0; expert < op.count; ++expert)
      if (starts_[expert + 1]) needs.push_back({expert, starts_[expert + 1], op.first[expert], op.second[expert]});
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    sources_.resize(starts_.back()), targets_.resize(starts_.back());
    std::vector<int64_t> next = starts_;
    each_choice([&](int64_t expert, int64_t token, int64_t k) {
      sources_[next[expert]] = token * c.batch.stride + op.from;
      targets_[next[expert]++] = token * c.batch.stride + op.to + k * hidden;
    });
  }

  // As many tokens at a time as the workspace has rows.
  int compute(const std::vector<Need>& ready) {
    for (const Need& need : ready)
      for (int64_t done = 0, count; done < need.tokens; done += count) {
        count = std::min(need.tokens - done, c_.batch.rows);
        if (rows_ + count > c_.batch.rows)
          if (const int fault = flush()) return fault;
        const int64_t first = starts_[need.expert] + done;
        const Rows inner{c_.batch.at(rows_, op_.spare), c_.batch.stride};
        const Rows x{c_.batch.workspace, 0, &sources_[first]}, y{c_.batch.workspace, 0, &targets_[first]};
        firsts_.push_back({need.first, op_.first_bias.from(need.expert * need.first.rows), x, inner, count});
        seconds_.push_back({need.second, op_.second_bias.from(need.expert * need.second.rows), inner, y, count});
        rows_ += count;
      }
    return flush();
  }

  std::vector<Need> needs;

 private:
  int flush() {
    const int64_t inner = op_.second->cols, up = op_.activation.step == 1 ? inner : 1;
    const auto activate = [&](int64_t row) {
      float* gate = c_.batch.at(row, op_.spare);
      return c_.isa.floats.activate(op_.activation, gate, gate + up, inner, gate), 0;
    };
    int fault = matmul(c_.team, c_.isa, firsts_.data(), firsts_.size());
    if (!fault) fault = c_.team.each(rows_, activate);
    if (!fault) fault = matmul(c_.team, c_.isa, seconds_.data(), seconds_.size());
    firsts_.clear(), seconds_.clear(), rows_ = 0;
    return fault;
  }

  const Context& c_;
  const Experts& op_;
  std::vector<int64_t> starts_;             // of each expert's choices
  std::vector<int64_t> sources_, targets_;  // in the workspace, for each choice
  std::vector<Product> firsts_, seconds_;
  int64_t rows_ = 0;
};

}  // namespace

void route(const Context& c, const Route& op, int64_t token) {
  float *scores = c.batch.at(token, op.from), *ranked = scores + op.count;
  float *chosen = c.batch.at(token, op.to), *weights = chosen + op.top_k;
  if (op.sigmoid) {
    c.isa.floats.activate({Activation::kSigmoid}, scores, nullptr, op.count, scores);
    std::fill_n(ranked, op.count, 0.0f);
    if (op.correction.values) read_floats(op.correction.dtype, op.correction.values, 0, op.count, ranked);
    for (int64_t i = 0; i < op.count; ++i) ranked[i] += scores[i];
    if (op.kept_groups < op.groups) keep_best_groups(op, ranked);
    choose(ranked, op.count, op.top_k, chosen);
  } else {
    choose(scores, op.count, op.top_k, chosen);
    c.isa.floats.softmax(scores, op.count);
  }
  float sum = op.epsilon;
  for (int64_t k = 0; k < op.top_k; ++k) sum += weights[k] = scores[int64_t(chosen[k])];
  for (int64_t k = 0; k < op.top_k; ++k) weights[k] = (op.normalized ? weights[k] / sum : weights[k]) * op.factor;
}

int prefetch_experts(const Context& c, const Prefetch& op) {
  std::vector<Need> guesses;  // the likeliest first
  for (int64_t k = 0; k < op.top_k; ++k)
    for (int64_t token = 0; token < c.tokens; ++token) {
      const int64_t id = c.batch.at(token, op.choice)[k];
      const auto known = std::find_if(guesses.begin(), guesses.end(), [&](Need& need) { return need.expert == id; });
      if (known == guesses.end()) guesses.push_back({id, 1, op.first[id], op.second[id]});
      else ++known->tokens;
    }
  return op.cache->prefetch(op.cache_layer, std::move(guesses), c.tokens, op.deferred), 0;
}

int run_experts(const Context& c, const Experts& op) {
  Mixture mixture(c, op);
  if (!op.cache) return mixture.compute(mixture.needs);
  const auto compute = [&](const std::vector<Need>& ready) { return mixture.compute(ready); };
  return op.cache->supply(c.team, op.cache_layer, mixture.needs, c.tokens, compute);
}

}  // namespace snugfit
