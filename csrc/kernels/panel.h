// What the int8 products of all formats share: a block's sums, and the loops for many tokens.
#pragma once

#include "tile.h"

namespace anybit {
namespace {

// Adds one block's products to the sums, for Vectors registers of rows and Tokens tokens. "Wide"
// weights take all eight bits, too many for narrow sums.
template <class I, bool Wide, int Vectors, int Tokens>
ANYBIT_INLINE void add_products(const typename I::V (*steps)[kSteps], const ActivationBlock* x,
                                typename I::V (&sums)[Tokens][Vectors]) {
    unroll<kSteps>([&](auto step) ANYBIT_LAMBDA {
        constexpr int kStep = step;
        typename I::V weights[Vectors];
        unroll<Vectors>([&](auto v) ANYBIT_LAMBDA { weights[v] = steps[v][kStep]; });
        unroll<Tokens>([&](auto t) ANYBIT_LAMBDA {
            unroll<Vectors>([&](auto v) ANYBIT_LAMBDA {
                sums[t][v] = I::template dot_step<Wide, kStep>(sums[t][v], weights[v], x[t].values);
            });
        });
    });
}

// The integer sums of one block.
template <class I, bool Wide, int Vectors, int Tokens>
ANYBIT_INLINE void multiply_block(const typename I::V (*steps)[kSteps], const ActivationBlock* x,
                                  typename I::V (&sums)[Tokens][Vectors]) {
    if constexpr (I::kTokenPairs) {
        I::template multiply_pairs<Vectors, Tokens>(steps, x, sums);
    } else {
        unroll<Tokens>([&](auto t) ANYBIT_LAMBDA {
            unroll<Vectors>([&](auto v) ANYBIT_LAMBDA { sums[t][v] = I::splat32(x[t].unbias); });
        });
        add_products<I, Wide>(steps, x, sums);
    }
}

// Many tokens: codes are expanded once into a panel that stays in L1 for all of them.
template <class I>
constexpr int kPanelVectors = I::kPanelTiles * kParts<I>;

template <class I>
struct PanelBlock {
    typename I::V steps[kPanelVectors<I>][kSteps];
    typename I::F scales[kPanelVectors<I>];
};

template <class I>
constexpr int kPanelBlocks = 32 / I::kPanelTiles;

// Calls body(token, vector, its total) for a register tile. totals: [tile][kMaxSliceTokens][16]
template <class I, int Tokens, class Body>
ANYBIT_INLINE void for_each_total(float* totals, Body&& body) {
    unroll<Tokens>([&](auto t) ANYBIT_LAMBDA {
        unroll<kPanelVectors<I>>([&](auto v) ANYBIT_LAMBDA {
            body(t, v,
                 totals + (v / kParts<I> * kMaxSliceTokens + t) * kTileRows +
                     v % kParts<I> * I::kRows);
        });
    });
}

// Each pass over a panel fetches this much of the next one, for each block.
constexpr int kFetchBytes = 2 * kLineBytes;

// One block's share of the next panel's codes, unless those are null, and of the next pass's
// activations, which in all outgrow L2.
template <int Tokens>
ANYBIT_INLINE void prefetch_for_panel(uintptr_t& codes, uintptr_t activations) {
    if (codes) {
        prefetch(codes);
        prefetch(codes + kLineBytes);
        codes += kFetchBytes;
    }
    for (size_t at = 0; at < Tokens * sizeof(ActivationBlock); at += kLineBytes)
        prefetch(activations + at);
}

// `kernel(tokens)` gives the function that multiplies a panel by that many of Width tokens.
template <class I, int Width, class Expand, class Kernel, class Finish>
ANYBIT_INLINE void multiply_slice(const Product& p, const Slice& slice, Expand expand,
                                  Kernel kernel, Finish finish) {
    const Matrix& m = p.matrix;
    const int64_t tokens = slice.end_token - slice.first_token;
    const int64_t passes = (tokens + Width - 1) / Width, rest = tokens - (passes - 1) * Width;
    const auto multiply = kernel(Constant<Width>{});
    const auto multiply_rest = rest <= 2   ? kernel(Constant<2>{})
                               : rest <= 4 ? kernel(Constant<(Width < 4 ? Width : 4)>{})
                               : rest <= 8 ? kernel(Constant<(Width < 8 ? Width : 8)>{})
                                           : multiply;
    const int64_t panels = (m.blocks + kPanelBlocks<I> - 1) / kPanelBlocks<I>;
    const int64_t blocks_each = (m.blocks + panels - 1) / panels;
    PanelBlock<I> panel[kPanelBlocks<I>];
    alignas(64) float totals[I::kPanelTiles][kMaxSliceTokens * kTileRows];
    for (int64_t tile = slice.first_tile; tile < slice.end_tile; tile += I::kPanelTiles) {
        const int members = int(smaller<int64_t>(I::kPanelTiles, slice.end_tile - tile));
        for (auto& member : totals)
            std::memset(member, 0, passes * Width * kTileRows * sizeof(float));
        for (int64_t block = 0; block < m.blocks; block += blocks_each) {
            const int blocks = int(smaller<int64_t>(blocks_each, m.blocks - block));
            expand(m, tile, block, blocks, panel);
            const bool last = block + blocks == m.blocks;
            const uintptr_t next = reinterpret_cast<uintptr_t>(tile_of(m, tile)) +
                                   (last ? I::kPanelTiles * m.tile_bytes
                                         : m.codes_at + (block + blocks) * m.block_bytes);
            const int64_t next_bytes = blocks * m.block_bytes + (last ? m.codes_at : 0);
            for (int64_t pass = 0; pass < passes; ++pass) {
                const int64_t fetched = pass / I::kPanelTiles * blocks * kFetchBytes;
                const uintptr_t upcoming = next + pass % I::kPanelTiles * m.tile_bytes + fetched;
                const int64_t token = slice.first_token + pass * Width;
                const int64_t count = pass + 1 < passes ? Width : rest;
                // Outputs lie a row apart, and often in another core's cache.
                for (int64_t t = 0; last && t < count; ++t)
                    for (int member = 0; member < members; ++member)
                        prefetch_to_write(p.y + (token + t) * m.rows + (tile + member) * kTileRows);
                (count == Width ? multiply : multiply_rest)(
                    panel, blocks, p.blocks + token * m.blocks + block * Width,
                    Width * m.blocks * sizeof(ActivationBlock),
                    totals[0] + pass * Width * kTileRows, fetched < next_bytes ? upcoming : 0);
                for (int member = 0; last && member < members; ++member)
                    finish(p, tile + member, token, count,
                           totals[member] + pass * Width * kTileRows);
            }
        }
    }
}

}  // namespace
}  // namespace anybit
