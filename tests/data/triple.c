/* A library of one custom operator: test.Triple multiplies a float tensor by three. */
#include <onnxruntime_c_api.h>

#define VERSION 15
#define TRY(call) if ((status = (call))) return status

static const OrtApi *api;

static void *create(const OrtCustomOp *op, const OrtApi *table, const OrtKernelInfo *info) { return &api; }
static void destroy(void *kernel) {}
static const char *name(const OrtCustomOp *op) { return "Triple"; }
static const char *provider(const OrtCustomOp *op) { return NULL; }
static size_t one(const OrtCustomOp *op) { return 1; }
static OrtMemType memory(const OrtCustomOp *op, size_t index) { return OrtMemTypeDefault; }

static ONNXTensorElementDataType floats(const OrtCustomOp *op, size_t index) {
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *op, size_t index) {
  return INPUT_OUTPUT_REQUIRED;
}

static OrtStatus *triple(OrtKernelContext *context) {
  OrtStatus *status;
  const OrtValue *input;
  OrtValue *output;
  OrtTensorTypeAndShapeInfo *outline;
  int64_t dims[8];
  size_t rank, count;
  float *x, *y;
  TRY(api->KernelContext_GetInput(context, 0, &input));
  TRY(api->GetTensorTypeAndShape(input, &outline));
  TRY(api->GetDimensionsCount(outline, &rank));
  TRY(api->GetDimensions(outline, dims, 8));
  TRY(api->GetTensorShapeElementCount(outline, &count));
  api->ReleaseTensorTypeAndShapeInfo(outline);
  TRY(api->KernelContext_GetOutput(context, 0, dims, rank, &output));
  TRY(api->GetTensorMutableData((OrtValue *)input, (void **)&x));
  TRY(api->GetTensorMutableData(output, (void **)&y));
  for (size_t index = 0; index < count; index++) y[index] = 3 * x[index];
  return NULL;
}

static void compute(void *kernel, OrtKernelContext *context) {
  if (triple(context)) abort();
}

static OrtCustomOp operator = {
    .version = VERSION,
    .CreateKernel = create,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = floats,
    .GetInputTypeCount = one,
    .GetOutputType = floats,
    .GetOutputTypeCount = one,
    .KernelCompute = compute,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = required,
    .GetOutputCharacteristic = required,
    .GetInputMemoryType = memory,
};

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  OrtStatus *status;
  OrtCustomOpDomain *domain;
  api = base->GetApi(VERSION);
  TRY(api->CreateCustomOpDomain("test", &domain));
  TRY(api->CustomOpDomain_Add(domain, &operator));
  return api->AddCustomOpDomain(options, domain);
}
