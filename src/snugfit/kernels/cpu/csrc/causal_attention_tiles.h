// One head's causal attention, a tile of queries and keys at a time. It is included once for each instruction set,
// after TARGET, `Floats`, `splat`, `fused` and kVectors, the width of a product's accumulators.
//
// Scores are [keys, queries], so each query's softmax stays in its own lane.

constexpr int kLanes = sizeof(Floats) / sizeof(float);

// c[rows, cols] = a[rows, depth] b[depth, cols], or += if `adds`. The rows of b and c are `stride` apart.
template <int Vectors = kVectors>
TARGET void multiply(Strided a, const float* b, float* c, int stride, int rows, int depth, int cols, bool adds) {
  for (; cols >= Vectors * kLanes; cols -= Vectors * kLanes, b += Vectors * kLanes, c += Vectors * kLanes)
    for (int row = 0; row < rows; row += kRows) {
      Floats sums[kRows][Vectors], lanes[Vectors];
      UNROLL for (int r = 0; r < kRows; ++r)
        UNROLL for (int v = 0; v < Vectors; ++v)
          sums[r][v] = adds ? reinterpret_cast<const Floats*>(c + (row + r) * stride)[v] : splat(0);
      for (int k = 0; k < depth; ++k) {
        UNROLL for (int v = 0; v < Vectors; ++v) lanes[v] = reinterpret_cast<const Floats*>(b + k * stride)[v];
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats factor = splat(a.values[(row + r) * a.row_stride + k * a.col_stride]);
          UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fused(factor, lanes[v], sums[r][v]);
        }
      }
      UNROLL for (int r = 0; r < kRows; ++r)
        UNROLL for (int v = 0; v < Vectors; ++v) reinterpret_cast<Floats*>(c + (row + r) * stride)[v] = sums[r][v];
    }
  if constexpr (Vectors > 1)
    if (cols) multiply<Vectors / 2>(a, b, c, stride, rows, depth, cols, adds);
}

// The tile of tokens from `first` on as [kTile, size], with zeros after the last token.
TARGET void read_tile(const CausalAttention& call, const Heads& from, Place place, int64_t first, float* tile) {
  const int count = call.tokens - first < kTile ? call.tokens - first : kTile;
  const int item = item_bytes(call.dtype);
  for (int t = 0; t < count; ++t) {
    const int64_t at = from.at(place.row, place.head, first + t);
    read_floats(call.dtype, from.values, at, call.size, tile + t * call.size);
    for (int byte = 0; first + t + kTile < call.tokens && byte < call.size * item; byte += 64)  // the next tile's
      __builtin_prefetch(static_cast<const char*>(from.values) + (at + kTile * from.strides[2]) * item + byte, 0, 2);
  }
  std::fill(tile + count * call.size, tile + kTile * call.size, 0.0f);
}

TARGET void transpose(const float* __restrict tile, int size, float* __restrict columns) {
  for (int col = 0; col < size; ++col)
    for (int t = 0; t < kTile; ++t) columns[col * kTile + t] = tile[t * size + col];
}

// From [size, kTile].
TARGET void write_columns(const CausalAttention& call, const Heads& to, Place place, int64_t first,
                          const float* columns) {
  for (int t = 0; t < kTile && first + t < call.tokens; ++t) {
    float values[kLargestHead];
    for (int col = 0; col < call.size; ++col) values[col] = columns[col * kTile + t];
    write_floats(call.dtype, to.values, to.at(place.row, place.head, first + t), call.size, values);
  }
}

// Reads the keys and values from `start` on, and scores them. Returns their count, rounded up to kRows.
TARGET int score(const CausalAttention& call, Place place, int64_t first, int64_t start, int cols, Workspace& space) {
  const Place shared{place.row, place.head / (call.heads / call.key_heads)};
  const int count = round_up(std::min<int64_t>(kTile, call.tokens - start), kRows);
  read_tile(call, call.key, shared, start, space.keys);
  read_tile(call, call.value, shared, start, space.values);
  multiply({space.keys, call.size, 1}, space.query_columns, space.scores[0], kTile, count, call.size, cols, false);
  for (int k = 0; start == first && k < count; ++k) std::fill_n(space.scores[k], k, -INFINITY);
  return count;
}

// Reads the queries from `first` on, times the scale. Returns their count, rounded up to kLanes.
TARGET int read_queries(const CausalAttention& call, Place place, int64_t first, Workspace& space) {
  read_tile(call, call.query, place, first, space.queries);
  for (int i = 0; i < kTile * call.size; ++i) space.queries[i] *= call.scale;
  transpose(space.queries, call.size, space.query_columns);
  std::fill_n(space.result, kTile * call.size, 0.0f);
  return round_up(std::min<int64_t>(kTile, call.tokens - first), kLanes);
}

TARGET void forward(const CausalAttention& call, Place place, int64_t first, Workspace& space) {
  const int cols = read_queries(call, place, first, space);
  alignas(64) float tops[kTile], sums[kTile] = {}, factors[kTile];
  std::fill_n(tops, kTile, -INFINITY);
  for (int64_t start = 0; start <= first; start += kTile) {
    const int count = score(call, place, first, start, cols, space);
    std::copy_n(tops, kTile, factors);
    for (int k = 0; k < count; ++k)
      for (int q = 0; q < cols; ++q) tops[q] = space.scores[k][q] > tops[q] ? space.scores[k][q] : tops[q];
    for (int q = 0; q < cols; ++q) sums[q] *= factors[q] = exponential(factors[q] - tops[q]);
    for (int k = 0; k < count; ++k)
      for (int q = 0; q < cols; ++q) sums[q] += space.scores[k][q] = exponential(space.scores[k][q] - tops[q]);
    for (int col = 0; col < call.size; ++col)
      for (int q = 0; q < cols; ++q) space.result[col * kTile + q] *= factors[q];
    multiply({space.values, 1, call.size}, space.scores[0], space.result, kTile, call.size, count, cols, true);
  }
  for (int col = 0; col < call.size; ++col)
    for (int q = 0; q < cols; ++q) space.result[col * kTile + q] /= sums[q];
  write_columns(call, call.out, place, first, space.result);
  float* log_sums = call.log_sums + (place.row * call.heads + place.head) * call.tokens;
  for (int q = 0; q < kTile && first + q < call.tokens; ++q) log_sums[first + q] = tops[q] + std::log(sums[q]);
}

// Sets the gradient of the queries from `first` on, and adds to their head's gradients of the keys and values.
TARGET void backward(const CausalAttention& call, Place place, int64_t first, float* for_keys, float* for_values,
                     Workspace& space) {
  const int cols = read_queries(call, place, first, space), size = call.size;
  const int queries = std::min<int64_t>(kTile, call.tokens - first);
  alignas(64) float log_sums[kTile] = {}, overlaps[kTile] = {};  // of each result and its gradient
  std::copy_n(call.log_sums + (place.row * call.heads + place.head) * call.tokens + first, queries, log_sums);
  read_tile(call, call.for_out, place, first, space.gradients);
  transpose(space.gradients, size, space.gradient_columns);
  read_tile(call, call.out, place, first, space.keys);  // the keys' and values' room is free until the loop
  transpose(space.keys, size, space.values);
  for (int col = 0; col < size; ++col)
    for (int q = 0; q < kTile; ++q)
      overlaps[q] += space.values[col * kTile + q] * space.gradient_columns[col * kTile + q];
  for (int64_t start = 0; start <= first; start += kTile) {
    const int count = score(call, place, first, start, cols, space);
    multiply({space.values, size, 1}, space.gradient_columns, space.for_scores[0], kTile, count, size, cols, false);
    for (int k = 0; k < count; ++k)
      for (int q = 0; q < cols; ++q) {
        space.scores[k][q] = exponential(space.scores[k][q] - log_sums[q]);
        space.for_scores[k][q] = space.scores[k][q] * (space.for_scores[k][q] - overlaps[q]);
      }
    const bool adds = start < first;  // no earlier query sees the last tile's keys
    multiply({space.scores[0], kTile, 1}, space.gradients, for_values + start * size, size, count, queries, size, adds);
    multiply({space.for_scores[0], kTile, 1}, space.queries, for_keys + start * size, size, count, queries, size, adds);
    multiply({space.keys, 1, size}, space.for_scores[0], space.result, kTile, size, count, cols, true);
  }
  for (int i = 0; i < kTile * size; ++i) space.result[i] *= call.scale;
  write_columns(call, call.for_query, place, first, space.result);
}

// Writes the sum of what the heads that share a key head have found. `sums` is the first one's.
TARGET void gather(const CausalAttention& call, Place place, float* sums, int64_t head_stride, const Heads& to) {
  for (int64_t head = 1; head < call.heads / call.key_heads; ++head)
    for (int64_t i = 0; i < call.tokens * call.size; ++i) sums[i] += sums[head * head_stride + i];
  for (int64_t t = 0; t < call.tokens; ++t)
    write_floats(call.dtype, to.values, to.at(place.row, place.head, t), call.size, sums + t * call.size);
}

constexpr Routines kRoutines = {forward, backward, gather};
