// The engine's part of the Python module.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../bindings.h"
#include "../dispatch.h"
#include "operations.h"
#include "program.h"

namespace nb = nanobind;

namespace anybit {

namespace {

// Operations stay opaque to Python, which only hands them back to a Program.
struct Handle {
    Operation operation;
};

template <class... Arguments>
auto handle_of(Operation (*make)(Arguments...)) {
    return [make](Arguments... arguments) { return Handle{make(std::move(arguments)...)}; };
}

using ChunkFields = std::tuple<std::vector<int32_t>, int32_t, std::vector<int32_t>, int32_t>;

}  // namespace

void bind_engine(nb::module_& module) {
    module.attr("PAGE_TOKENS") = kPageTokens;
    module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
    module.attr("EMBEDDED") = kEmbedded;
    nb::enum_<Element>(module, "Element")
        .value("float32", Element::kFloat32)
        .value("float16", Element::kFloat16)
        .value("bfloat16", Element::kBFloat16)
        .value("int8", Element::kInt8);
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::kSilu)
        .value("gelu_tanh", Activation::kGeluTanh)
        .value("gelu", Activation::kGelu)
        .value("relu", Activation::kRelu);

    nb::class_<Value>(module, "Value")
        .def("__init__",
             [](Value* self, Address data, int64_t width, int64_t stride, bool per_output) {
                 new (self) Value{at<float>(data), width, stride, per_output};
             });
    nb::class_<Weight>(module, "Weight");
    module.def("quantized_weight", [](const Spec& spec, Address packed, Address order, Address bias,
                                      bool exact) {
        Matrix matrix = describe(spec, at<void>(packed));
        matrix.order = at<int32_t>(order);
        return Weight{
            matrix, {spec.rows, spec.cols, Element::kInt8, nullptr}, at<float>(bias), exact};
    });
    module.def("dense_weight", [](int64_t rows, int64_t cols, Element element, Address tiles,
                                  Address bias) {
        return Weight{
            std::nullopt, {rows, cols, element, at<uint8_t>(tiles)}, at<float>(bias), true};
    });
    nb::class_<Expert>(module, "Expert")
        .def(nb::init<Weight, Weight, Weight, Updates, Updates, Updates>());
    nb::class_<Update>(module, "Update")
        .def("__init__", [](Update* self, Weight down, Weight up, Address gains) {
            new (self) Update{down, up, at<float>(gains)};
        });

    nb::class_<Handle>(module, "Operation");
    module.def("embed", handle_of(embed));
    module.def("substitute", handle_of(substitute));
    module.def("add", handle_of(add));
    module.def("activate", handle_of(activate));
    module.def("soft_cap", handle_of(soft_cap));
    module.def("rope", handle_of(rope));
    module.def("select_outputs", handle_of(select_outputs));
    module.def("project", handle_of(project));
    module.def("adapt", handle_of(adapt));
    module.def("call_out", handle_of(call_out));
    module.def("route", handle_of(route));
    module.def("experts", handle_of(experts));
    module.def("norm", [](Value x, Address weight, Address bias, int64_t size, float epsilon,
                          bool centre, Value out) {
        return Handle{norm(x, at<float>(weight), at<float>(bias), size, epsilon, centre, out)};
    });
    module.def("angles", [](Address frequencies, float factor, Value out) {
        return Handle{angles(at<float>(frequencies), factor, out)};
    });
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
