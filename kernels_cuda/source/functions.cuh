// The element-wise ops, by their names in the graph. `first` and `second` are an op's options.
namespace op {

__device__ __forceinline__ float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }
__device__ __forceinline__ float between(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

#define DEFINE(name, expression) \
    template <class Value> \
    __device__ __forceinline__ float name(Value x, Value y = {}, float first = 0.0f, float second = 0.0f) { \
        return expression; \
    }

DEFINE(cpy, x)
DEFINE(add, x + y)
DEFINE(sub, x - y)
DEFINE(mul, x * y)
DEFINE(div, x / y)
DEFINE(equal, x == y)
DEFINE(hide, y > 0.0f ? minus_infinity() : x)
DEFINE(scale, x * first + second)
DEFINE(clamp, between(x, first, second))
DEFINE(abs, fabsf(x))
DEFINE(neg, -x)
DEFINE(sgn, (x > 0.0f) - (x < 0.0f))
DEFINE(step, x > 0.0f)
DEFINE(floor, floorf(x))
DEFINE(sqr, x * x)
DEFINE(sqrt, sqrtf(x))
DEFINE(exp, expf(x))
DEFINE(log, logf(x))
DEFINE(sin, sinf(x))
DEFINE(cos, cosf(x))
DEFINE(tanh, tanhf(x))
DEFINE(relu, x < 0.0f ? 0.0f : x)
DEFINE(leaky_relu, x < 0.0f ? x * first : x)
DEFINE(elu, x < 0.0f ? expm1f(x) : x)
DEFINE(sigmoid, logistic(x))
DEFINE(silu, x * logistic(x))
DEFINE(gelu, x * logistic(1.5957691216f * x * (1.0f + 0.044715f * x * x)))  // the factor is the root of 8 / pi
DEFINE(gelu_erf, 0.5f * x * erfcf(-0.7071067812f * x))
DEFINE(gelu_quick, x * logistic(1.702f * x))
DEFINE(hardsigmoid, between((x + 3.0f) / 6.0f, 0.0f, 1.0f))
DEFINE(hardswish, x * hardsigmoid(x))
DEFINE(softplus, relu(x) + log1pf(expf(-fabsf(x))))
DEFINE(reglu, relu(x) * y)
DEFINE(swiglu, silu(x) * y)
DEFINE(geglu, gelu(x) * y)
DEFINE(geglu_erf, gelu_erf(x) * y)
DEFINE(geglu_quick, gelu_quick(x) * y)
DEFINE(swiglu_oai, (x = x > second ? second : x, x * logistic(first * x) * (between(y, -second, second) + 1.0f)))
DEFINE(situ, first * tanhf(x / first) * logistic(x) * second * tanhf(y / second))

}  // namespace op
