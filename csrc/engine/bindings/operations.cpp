// The weights, the values and the stateless operations, in the Python module.
#include "../operations.h"

#include "handle.h"

namespace anybit {

void bind_engine(nb::module_& module) {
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
    nb::enum_<Function>(module, "Function")
        .value("silu", Function::kSilu)
        .value("gelu", Function::kGelu)
        .value("gelu_tanh", Function::kGeluTanh)
        .value("relu", Function::kRelu)
        .value("neg", Function::kNeg)
        .value("abs", Function::kAbs)
        .value("floor", Function::kFloor)
        .value("sqrt", Function::kSqrt)
        .value("rsqrt", Function::kRsqrt)
        .value("exp", Function::kExp)
        .value("log", Function::kLog)
        .value("tanh", Function::kTanh)
        .value("sigmoid", Function::kSigmoid)
        .value("softplus", Function::kSoftplus)
        .value("add", Function::kAdd)
        .value("sub", Function::kSub)
        .value("mul", Function::kMul)
        .value("div", Function::kDiv)
        .value("min", Function::kMin)
        .value("max", Function::kMax)
        .value("gt", Function::kGreater)
        .value("eq", Function::kEqual)
        .value("where", Function::kWhere);

    nb::class_<Term>(module, "Term");
    module.def("input_term", [](int index, std::vector<int32_t> columns) {
        return Term{Term::Kind::kInput, {}, {index}, 0, std::move(columns), {}};
    });
    module.def("constant_term", [](std::vector<float> values) {
        return Term{Term::Kind::kConstant, {}, {}, 0, {}, std::move(values)};
    });
    module.def("position_term", [] { return Term{Term::Kind::kPosition, {}, {}, 0, {}, {}}; });
    module.def("apply_term", [](Function function, std::vector<int> operands) {
        return Term{Term::Kind::kApply, function, std::move(operands), 0, {}, {}};
    });
    module.def("reduce_term", [](Function function, int operand, int64_t group) {
        return Term{Term::Kind::kReduce, function, {operand}, group, {}, {}};
    });
    nb::class_<Formula>(module, "Formula").def(nb::init<std::vector<Term>, int64_t>());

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
    nb::class_<Layer>(module, "Layer").def(nb::init<Weight, Updates>());
    nb::class_<Expert>(module, "Expert").def(nb::init<std::vector<Layer>, Layer>());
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
    module.def("elementwise", handle_of(elementwise));
    module.def("concat", handle_of(concat));
    module.def("project_heads", handle_of(project_heads));
    module.def("top_k", handle_of(top_k));
    module.def("experts", handle_of(experts));
    module.def("norm", [](Value x, Address weight, Address bias, int64_t size, float epsilon,
                          bool centre, Value out) {
        return Handle{norm(x, at<float>(weight), at<float>(bias), size, epsilon, centre, out)};
    });
    module.def("angles", [](Address frequencies, std::vector<int> axes, float factor, Value out) {
        return Handle{angles(at<float>(frequencies), std::move(axes), factor, out)};
    });

    bind_attention(module);
    bind_recurrent(module);
}

}  // namespace anybit
