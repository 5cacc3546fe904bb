// Steps, caches and attention, in the Python module.
#include "../attention.h"

#include "../../dispatch.h"
#include "../program.h"
#include "handle.h"

namespace anybit {

using ChunkFields = std::tuple<std::vector<int32_t>, int32_t, std::vector<int32_t>, int32_t>;

void bind_attention(nb::module_& module) {
    module.attr("PAGE_TOKENS") = kPageTokens;
    module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
    module.attr("EMBEDDED") = kEmbedded;
    module.def("head_page_bytes", &head_page_bytes);
    module.def("attention",
               [](Value queries, Value keys, Value values, int head_dim, float scale, float softcap,
                  int32_t window, Address cache, int64_t page_stride, Element element, Value out) {
                   const AttentionSpec spec{int(queries.width / head_dim),
                                            int(keys.width / head_dim),
                                            head_dim,
                                            scale,
                                            softcap,
                                            window,
                                            at<uint8_t>(cache),
                                            page_stride,
                                            element};
                   return Handle{attention(spec, queries, keys, values, out)};
               });

    nb::class_<Program>(module, "Program")
        .def("__init__",
             [](Program* self, const InstructionSet& isa, int64_t tokens, int64_t outputs,
                int64_t vocabulary, int64_t positions, int64_t pages) {
                 new (self) Program(*isa.kernels, {tokens, outputs, vocabulary, positions, pages});
             })
        .def("append", [](Program& self, const Handle& handle,
                          int section) { self.append(handle.operation, section); })
        .def(
            "run",
            [](Program& self, std::vector<ChunkFields> fields, std::vector<int32_t> adapters,
               int threads, bool timed, bool has_embeddings) {
                std::vector<Chunk> chunks;
                for (auto& [tokens, first_position, pages, outputs] : fields)
                    chunks.push_back({std::move(tokens), first_position, std::move(pages), outputs,
                                      adapters.empty() ? 0 : adapters.at(chunks.size())});
                return self.run(chunks, threads, timed, has_embeddings);
            },
            nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace anybit
