// Compares the NEON routines with the scalar twin, bit for bit, and those for training with plain sums.
// Prints each case that differs, and then the count.
#include <cstdio>
#include <random>
#include <vector>

#include "causal_attention.h"
#include "matmul.h"

using namespace snugfit;

namespace {

std::mt19937 source(1);
int cases = 0, failures = 0;

template <class T, class Make>
std::vector<T> filled(int64_t count, Make make) {
  std::vector<T> values(count);
  for (T& value : values) value = make();
  return values;
}

float normal() { return std::normal_distribution<float>()(source); }
std::vector<float> normals(int64_t count) { return filled<float>(count, normal); }

template <class Work>
void compare(const char* name, int a, int b, int c, Work work) {
  const std::vector<float> found = work(kNeon), expected = work(kScalar);
  bool informative = false;
  for (float value : expected) informative |= std::isfinite(value) && value != 0;
  ++cases;
  if (!informative || std::memcmp(found.data(), expected.data(), found.size() * sizeof(float)))
    ++failures, std::printf("%s %d %d %d differs\n", name, a, b, c);
}

// So that the largest of each 128 is `top` steps.
void round_spans(float* values, int64_t count, float top) {
  for (int64_t first = 0; first < count; first += 128) {
    const int64_t stop = std::min(first + 128, count);
    const float largest = largest_magnitude(values + first, stop - first);
    for (int64_t i = first; largest && i < stop; ++i) values[i] = std::rint(values[i] * (top / largest)) * (largest / top);
  }
}

// Against sums in double, of weights that are rounded to 8 bits and inputs to 16.
void reversed(const Weight& w, int tokens) {
  const int64_t stride = w.tiles() * kTileRows;
  std::vector<float> weight(w.cols * stride), x = normals(tokens * w.rows), y(tokens * w.cols, 1.0f);
  dequantize(w, weight.data(), stride, 1);
  const int status = add_reversed(w, {x.data(), tokens, w.rows, w.cols, Dtype::kFloat32, 1, false}, y.data());
  for (int token = 0; token < tokens; ++token) round_spans(&x[token * w.rows], w.rows, 127 * 256);
  double error = 0, size = 0;
  for (int64_t col = 0; col < w.cols; ++col) {
    float* column = &weight[col * stride];
    round_spans(column, stride, 127);
    for (int token = 0; token < tokens; ++token) {
      double sum = 1;
      for (int64_t row = 0; row < w.rows; ++row) sum += double(x[token * w.rows + row]) * column[row];
      error += std::pow(y[token * w.cols + col] - sum, 2), size += sum * sum;
    }
  }
  ++cases;
  if (status || !(error < 1e-11 * size)) ++failures, std::printf("reversed %d %d %d differs\n", w.bits, int(w.cols), tokens);
}

// `w` has its width, its types and its table.
void products(Weight w, int rows, int cols, int group) {
  const int bits = w.bits;
  w.rows = rows, w.cols = cols, w.divide(group, 2 * std::max(group, kChunkCols));
  const int64_t grids = w.tiles() * w.groups * kTileRows;
  const auto codes = filled<uint8_t>(w.tiles() * w.tile_bytes(), [] { return source(); });
  const auto halves = filled<uint16_t>(2 * grids, [] { return to_half(normal()); });
  const auto zeros = filled<uint8_t>(grids, [&] { return source() % (1 << bits); });
  const auto channels = normals(cols), bias = normals(rows);
  const auto* floats = reinterpret_cast<const uint8_t*>(halves.data());
  w.codes = codes.data(), w.block_scales = floats, w.channel_scales = channels.data();
  w.scales = w.scale_type == Scales::kFloat16 ? floats : codes.data();
  w.zeros = w.zero_type == Zeros::kHalves ? floats + 2 * grids : zeros.data();
  reversed(w, 1), reversed(w, 19);
  for (int tokens : {1, 2, 3, 4, 5, 6, 7, 20}) {
    auto x = normals(tokens * cols);
    compare("matmul", bits, cols, tokens, [&](const InstructionSet& isa) {
      std::vector<float> y(tokens * rows);
      const Product product{w, {bias.data(), Dtype::kFloat32}, {x.data(), cols}, {y.data(), rows}, tokens};
      Team::run(1, [&](Team& team) { return matmul(team, isa, &product, 1); });
      return y;
    });
  }
}

void shapes(int bits, Scales scales, Zeros zeros, const LevelTable* table) {
  Weight w{};
  w.bits = bits, w.scale_type = scales, w.zero_type = zeros, w.table = table, w.rotated = zeros == Zeros::kNone;
  products(w, 16, 32, 32), products(w, 50, 200, 96), products(w, 35, 330, 64);
  if (bits == 4) products(w, 650, 64, 32);
  if (table ? bits == 4 && table->narrow : scales != Scales::kFloat16 && (bits < 4 || bits == 6)) products(w, 35, 200, 16);
}

void dense_products(Dtype dtype, int rows, int cols, int tokens) {
  std::vector<float> stored(rows * cols), x = normals(tokens * cols);
  write_floats(dtype, stored.data(), 0, rows * cols, normals(rows * cols).data());
  Weight w{};
  w.codes = reinterpret_cast<uint8_t*>(stored.data()), w.rows = rows, w.cols = cols, w.dtype = dtype;
  compare("dense", int(dtype), cols, tokens, [&](const InstructionSet& isa) {
    std::vector<float> y(tokens * rows);
    const Product product{w, {}, {x.data(), cols}, {y.data(), rows}, tokens};
    Team::run(1, [&](Team& team) { return matmul(team, isa, &product, 1); });
    return y;
  });
}

void delta_rule(int size) {
  const auto x = normals(3 * size), start = normals(size * size);
  compare("delta rule", size, 0, 0, [&](const InstructionSet& isa) {
    std::vector<float> state = start, out(size);
    const DeltaToken token{&x[0], &x[size], &x[2 * size], out.data(), 0.9f, 0.1f}, tokens[] = {token, token};
    isa.floats.delta_rule(state.data(), size, size, tokens, 2);
    return out;
  });
}

void attention(Dtype dtype, int size, int count) {
  constexpr int kLength = 150;
  const int64_t stride = 4 * size;
  std::vector<uint8_t> cache(2 * kLength * stride);
  for (int row = 0; row < 2 * kLength; ++row) {
    const auto x = normals(size);
    if (dtype == Dtype::kInt8) write_int8_row(&cache[row * stride], size, x.data());
    write_floats(dtype, &cache[row * stride], 0, size, x.data());
  }
  const auto values = normals(count * size);
  const auto mask = filled<uint8_t>(kLength, [] { return source() % 4 > 0; });
  compare("attention", int(dtype), size, count, [&](const InstructionSet& isa) {
    std::vector<float> out(count * size), scratch(kKeyTile * size);
    std::vector<Query> queries;
    for (int q = 0; q < count; ++q)
      queries.push_back({&values[q * size], &out[q * size], q % 2 ? mask.data() : nullptr, 3 * q, kLength - 5 * q});
    const Head head{cache.data(), &cache[kLength * stride], stride, stride, size, dtype};
    isa.floats.attend(head, count == 3 ? 2 : 0, queries.data(), count, scratch.data());
    return out;
  });
}

// One head: the result, and then the gradients of the queries, keys and values.
void training_attention(int tokens, int size) {
  const int count = tokens * size;
  auto q = normals(count), k = normals(count), v = normals(count), g = normals(count), found = normals(4 * count);
  std::vector<float> log_sums(tokens), sums(2 * (tokens + 3) * size);
  const auto head = [&](std::vector<float>& all, int part = 0) { return Heads{&all[part * count], {0, 0, size}}; };
  CausalAttention call{1, 1, 1, tokens, size, 0.25f, Dtype::kFloat32, 1, 0, head(q), head(k), head(v), head(found),
                       log_sums.data(), head(g), head(found, 1), head(found, 2), head(found, 3)};
  causal_attention(call), call.sums = sums.data(), causal_attention(call);
  std::vector<double> expected(4 * count);
  for (int t = 0; t < tokens; ++t) {
    std::vector<double> weights(t + 1), slopes(t + 1);
    double total = 0, mean = 0;
    for (int s = 0; s <= t; ++s) {
      for (int c = 0; c < size; ++c)
        weights[s] += q[t * size + c] * k[s * size + c], slopes[s] += g[t * size + c] * v[s * size + c];
      total += weights[s] = std::exp(weights[s] * call.scale), mean += weights[s] * slopes[s];
    }
    for (int s = 0; s <= t; ++s)
      for (int c = 0, own = t * size, seen = s * size; c < size; ++c, ++own, ++seen) {
        const double weight = weights[s] / total, slope = weight * (slopes[s] - mean / total) * call.scale;
        expected[own] += weight * v[seen], expected[count + own] += slope * k[seen];
        expected[2 * count + seen] += slope * q[own], expected[3 * count + seen] += weight * g[own];
      }
  }
  bool close = true;
  for (int i = 0; i < 4 * count; ++i) close &= std::fabs(found[i] - expected[i]) < 1e-4;
  ++cases;
  if (!close) ++failures, std::printf("training attention %d %d differs\n", tokens, size);
}

}  // namespace

int main() {
  if (!kNeon.supported()) return std::puts("unsupported"), 0;
  const float narrow[] = {-32, 28, -6, 3, 22, -21, 9, 0, -3, 6, -9, 13, -12, 17, -16, -26}, wide[] = {-127, 113, -10, 38};
  const LevelTable tables[] = {{narrow, 4}, {narrow, 8}, {narrow, 16}, {wide, 4}};
  for (int bits : {2, 3, 4, 5, 6, 8}) {
    for (Zeros zeros : {Zeros::kBytes, Zeros::kHalves}) shapes(bits, Scales::kFloat16, zeros, nullptr);
    shapes(bits, Scales::kInt8, Zeros::kMins, nullptr), shapes(bits, Scales::kE3M4, Zeros::kNone, nullptr);
    if (bits <= 4) shapes(bits, Scales::kE4M3, Zeros::kNone, tables + bits - 2);
  }
  shapes(4, Scales::kInt8, Zeros::kNone, tables + 3);
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16, Dtype::kInt8})
    for (int size : {8, 40, 128})
      for (int count : {1, 3, 9}) attention(dtype, size, count);
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16})
    for (int tokens : {1, 8}) dense_products(dtype, 37, 203, tokens);
  delta_rule(16), delta_rule(64);
  training_attention(7, 16), training_attention(150, 48);
  const auto x = normals(200), weight = normals(200);
  for (auto function : {Activation::kSwish, Activation::kGelu})
    compare("norm and activation", function, 0, 0, [&](const InstructionSet& isa) {
      std::vector<float> out(200);
      isa.floats.normalize({{weight.data(), Dtype::kFloat32}, {}, 1e-5, 1, function == Activation::kGelu},
                           x.data(), 200, out.data());
      isa.floats.activate({function, 1.5, 0.1}, out.data(), x.data(), 197, out.data());
      return out;
    });
  std::printf("%d of %d cases differ\n", failures, cases);
}
