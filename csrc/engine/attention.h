// Attention over a paged cache. Widths are checked by the caller, in anybit/ir/attention.py.
#pragma once

#include "step.h"

namespace anybit {

struct AttentionSpec {
    int heads, kv_heads, head_dim;
    float scale, softcap;
    int32_t window;
    uint8_t* cache;  // its share of page 0
    int64_t page_stride;
    Element element;
};

// The bytes that one KV head takes of a page.
int64_t head_page_bytes(int head_dim, Element element);

// Stores keys and values in the cache, then attends causally.
Operation attention(AttentionSpec spec, Value queries, Value keys, Value values, Value out);

}  // namespace anybit
