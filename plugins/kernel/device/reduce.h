// One reduction, by one block or many.
//
// A thread works on a tile of eight cells, whose loads are all in flight at once: four rows of two
// sources, two rows of four, or one row of eight. So one tree serves any number of sources, and
// only its arithmetic depends on the type. A cell holds a unit of `recipe.unit` elements.

constexpr u32 kCells = 8;

struct Tile {
  Window cells[kCells];
  // A row has 2^order cells.
  u32 order;
  u32 rows;
  // A bit for each cell that has a source, and for each whose source is scaled.
  u32 present;
  u32 scaled;
  // The elements between one of the thread's rows and the next.
  u32 pitch;
  // The thread's first element, and how many there are from it on, up to a bound.
  u64 first;
  u32 left;

  DEVICE u32 source(u32 cell) const { return cell & ((1u << order) - 1); }
  DEVICE u32 row(u32 cell) const { return cell >> order; }
};

DEVICE u32 element_bytes(const Recipe& recipe, u32 operand) {
  return recipe.wide >> operand & 1 ? 4 : recipe.element_bytes;
}

// The part of an operand that belongs to one row of a tile.
struct Piece {
  u64 address;
  u32 bytes;
  // Whether a whole unit is smaller than a vector, and so is expanded to be combined.
  bool small;

  DEVICE Piece(const Recipe& recipe, const Tile& tile, const u64* addresses, u32 operand, u32 row) {
    const u32 size = element_bytes(recipe, operand);
    const u32 left = tile.left - row * tile.pitch;
    address = addresses[operand] + (tile.first + row * tile.pitch) * size;
    bytes = (left < recipe.unit ? left : recipe.unit) * size;
    small = recipe.unit * size < sizeof(Vector);
  }
};

DEVICE void load_whole(Tile& tile, const Recipe& recipe, const u64* addresses) {
  const u64 offset = tile.first * recipe.element_bytes;
#pragma unroll
  for (u32 cell = 0; cell < kCells; cell++) {
    const u32 down = tile.row(cell) * thread_count() * u32(sizeof(Vector));
    if (tile.present >> cell & 1) {
      tile.cells[cell].vector = load_vector(addresses[tile.source(cell)] + offset + down);
    }
  }
}

DEVICE void store_whole(const Tile& tile, const Recipe& recipe, u64 address) {
  address += tile.first * recipe.element_bytes;
#pragma unroll
  for (u32 row = 0; row < kCells / 2; row++) {
    const u32 down = row * thread_count() * u32(sizeof(Vector));
    if (row < tile.rows) store_vector(address + down, tile.cells[row].vector);
  }
}

DEVICE void load_pieces(Tile& tile, const Recipe& recipe, const u64* addresses) {
  // Four bits a cell: the bytes to drop, and whether to expand.
  u32 repairs = 0;
#pragma unroll
  for (u32 cell = 0; cell < kCells; cell++) {
    if (tile.row(cell) * tile.pitch >= tile.left) break;
    if (!(tile.present >> cell & 1)) continue;
    const Piece piece(recipe, tile, addresses, tile.source(cell), tile.row(cell));
    if (!piece.small && piece.address % sizeof(Vector) == 0) {
      tile.cells[cell].vector = load_vector(piece.address);
    } else {
      // These may come from the block's cache, which acquiring a slot's stamp has emptied.
      tile.cells[cell].load_words(piece.address, piece.bytes);
      repairs |= (u32(piece.address & 3) | u32(piece.small) << 2) << 4 * cell;
    }
  }
  if (repairs == 0) return;
#pragma unroll
  for (u32 cell = 0; cell < kCells; cell++) {
    Window& window = tile.cells[cell];
    if (repairs >> 4 * cell == 0) break;
    window.shift(repairs >> 4 * cell & 3);
    if (repairs >> 4 * cell & 4) {
      window.vector = expand(window.vector.word[0], window.vector.word[1], recipe.data_type);
    }
  }
}

DEVICE void store_pieces(const Tile& tile, const Recipe& recipe, const u64* addresses, u32 to) {
#pragma unroll
  for (u32 row = 0; row < kCells / 2; row++) {
    if (row >= tile.rows || row * tile.pitch >= tile.left) break;
    const Piece piece(recipe, tile, addresses, to, row);
    Vector vector = tile.cells[row].vector;
    u32* word = vector.word;
    if (piece.small) {
      Words<u64>::put_bits(vector, 0,
                           contract(word[0], word[1], word[2], word[3], recipe.data_type));
    }
    store_any(piece.address, piece.bytes, vector);
  }
}

// Leaves the result of row `r` in cell `r`.
template <class Format>
DEVICE void combine_as(const Format format, Tile& tile, const Recipe& recipe, u64 scale) {
  Values<Format> sums[kCells / 2];
#pragma unroll
  for (u32 cell = 0; cell < kCells; cell += 2) {
    sums[cell / 2].read(format, tile.cells[cell].vector, tile.scaled >> cell & 1, scale);
    if (!(tile.present >> cell & 2)) continue;
    Values<Format> odd;
    odd.read(format, tile.cells[cell + 1].vector, tile.scaled >> cell & 2, scale);
    sums[cell / 2].merge(format, odd, recipe.operation);
  }
  if (tile.order > 1) {
    sums[0].merge(format, sums[1], recipe.operation);
    sums[1] = sums[2];
    if (tile.present >> 6 & 1) sums[1].merge(format, sums[3], recipe.operation);
    if (tile.order > 2) sums[0].merge(format, sums[1], recipe.operation);
  }
#pragma unroll
  for (u32 row = 0; row < kCells / 2; row++) {
    if (row < tile.rows) sums[row].write(format, tile.cells[row].vector, recipe.divisor);
  }
}

DEVICE void combine(Tile& tile, const Recipe& recipe, u64 scale) {
  switch (recipe.method) {
    case kInteger32: return combine_as(Integers<u32>(recipe.data_type), tile, recipe, scale);
    case kInteger64: return combine_as(Integers<u64>(recipe.data_type), tile, recipe, scale);
    case kFloat32: return combine_as(Floats<float, u32>(), tile, recipe, scale);
    case kFloat64: return combine_as(Floats<double, u64>(), tile, recipe, scale);
    case kHalves: return combine_as(Halves<false>(), tile, recipe, scale);
    case kBrainHalves: return combine_as(Halves<true>(), tile, recipe, scale);
  }
}

// As `combine`. The cells go through the thread's stack, where a loop can index them. In registers
// they would take eight copies of the code, and make the other reductions spill.
DEVICE void average(Tile& tile, const Recipe& recipe, const u32* flags) {
  alignas(sizeof(Vector)) Vector cells[kCells];
#pragma unroll
  for (u32 cell = 0; cell < kCells; cell++) cells[cell] = tile.cells[cell].vector;
#pragma unroll 1
  for (u32 row = 0; row < tile.rows && row * tile.pitch < tile.left; row++) {
    cells[row] = average(cells + (row << tile.order), flags, recipe.sources, recipe.divisor,
                         recipe.method, recipe.data_type, recipe.wide);
  }
#pragma unroll
  for (u32 row = 0; row < kCells / 2; row++) tile.cells[row].vector = cells[row];
}

DEVICE u64 read_scale(const Recipe& recipe) {
  if (recipe.scale_address == 0) return recipe.scale;
  Window window = {};
  window.load_words(recipe.scale_address, recipe.element_bytes);
  window.shift(recipe.scale_address & 3);
  if (recipe.element_bytes >= 4) return Words<u64>::get_bits(window.vector, 0);
  return expand(window.vector.word[0], 0, recipe.data_type).word[0];
}

// Does share number `part` of `parts`.
DEVICE void reduce_tiles(const Recipe recipe, const u64* addresses, const u32* flags, u64 scale,
                         u32 part, u32 parts) {
  Tile tile;
  tile.order = recipe.sources <= 2 ? 1 : recipe.sources <= 4 ? 2 : 3;
  tile.rows = kCells >> tile.order;
  tile.pitch = thread_count() * recipe.unit;
  const u32 stride = tile.rows * tile.pitch;
  tile.first = u64(part) * stride + thread_index() * recipe.unit;
  if (tile.first >= recipe.count) return;

  const u32 each_row = tile.order == 1 ? 0x55 : tile.order == 2 ? 0x11 : 0x01;
  tile.present = ((1u << recipe.sources) - 1) * each_row;
  tile.scaled = recipe.scaled * each_row;

  const u32 operands = recipe.sources + recipe.destinations;
  u32 low_bits = recipe.unit * recipe.element_bytes;
#pragma unroll 1
  for (u32 from = 0; from < recipe.sources; from++) low_bits |= u32(addresses[from]);
  const bool sources_aligned = low_bits % sizeof(Vector) == 0;
  const bool units_fill = recipe.unit * recipe.element_bytes == sizeof(Vector);

#pragma unroll 1
  for (; tile.first < recipe.count; tile.first += u64(parts) * stride) {
    // Otherwise all that follows from these is computed before the loop, and spills.
    forget(tile.order);
    forget(tile.present);
    forget(tile.scaled);
    forget(tile.pitch);
    forget(tile.rows);
    const u64 left = recipe.count - tile.first;
    tile.left = left < stride ? u32(left) : stride;
    const bool whole = units_fill && tile.left >= stride - tile.pitch + recipe.unit;
#pragma unroll
    for (Window& cell : tile.cells) cell = {};

    if (whole && sources_aligned) load_whole(tile, recipe, addresses);
    else load_pieces(tile, recipe, addresses);
    if (recipe.operation == kWeighted) average(tile, recipe, flags);
    else combine(tile, recipe, scale);
#pragma unroll 1
    for (u32 to = recipe.sources; to < operands; to++) {
      if (whole && addresses[to] % sizeof(Vector) == 0) store_whole(tile, recipe, addresses[to]);
      else store_pieces(tile, recipe, addresses, to);
    }
  }
}

// Does share number `part` of `parts`. `addresses` has the sources, then the destinations, and
// `flags` has the flags of the sources.
DEVICE void reduce(const Recipe& recipe, const u64* addresses, const u32* flags, u32 part,
                   u32 parts) {
  const u64 scale = read_scale(recipe);
  if (is_plain(recipe)) reduce_plain(recipe, addresses, scale, part, parts);
  else reduce_tiles(recipe, addresses, flags, scale, part, parts);
}
