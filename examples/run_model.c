/* Runs an optimized model on the GPU with no Python: only ONNX Runtime, the NVIDIA driver and the
 * provider library. The model's first input is read from a file of raw bytes, and its first output
 * is written to one.
 *
 *   cc run_model.c -I "$ORT/include" -L "$ORT/lib" -lonnxruntime -o run_model
 *   ./run_model /opt/libonnxopt_provider.so fast.onnx input.bin output.bin 1 3 224 224
 */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_DIMENSION = 5, MAX_RANK = 8 };

static const char* const PROVIDER = "OnnxOptExecutionProvider";
static const OrtApi* ort;

static void die(const char* message, const char* detail) {
  fprintf(stderr, "%s%s\n", message, detail);
  exit(1);
}

static void check(OrtStatus* status) {
  if (status) die(ort->GetErrorMessage(status), "");
}

static OrtSession* open_session(OrtEnv* env, const char* library, const char* model) {
  check(ort->RegisterExecutionProviderLibrary(env, PROVIDER, library));

  /* The provider has one device for each GPU, in CUDA's order. This takes the first. */
  const OrtEpDevice* const* devices;
  size_t count, i = 0;
  check(ort->GetEpDevices(env, &devices, &count));
  while (i < count && strcmp(ort->EpDevice_EpName(devices[i]), PROVIDER) != 0) ++i;
  if (i == count) die("not the provider library: ", library);

  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, NULL, NULL, 0));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static OrtValue* make_input(OrtSession* session, OrtAllocator* host, char** words, size_t rank) {
  int64_t shape[MAX_RANK];
  for (size_t i = 0; i < rank; ++i) shape[i] = atoll(words[i]);

  OrtTypeInfo* info;
  const OrtTensorTypeAndShapeInfo* tensor;
  ONNXTensorElementDataType type;
  OrtValue* input;
  check(ort->SessionGetInputTypeInfo(session, 0, &info));
  check(ort->CastTypeInfoToTensorInfo(info, &tensor));
  check(ort->GetTensorElementType(tensor, &type));
  check(ort->CreateTensorAsOrtValue(host, shape, rank, type, &input));
  ort->ReleaseTypeInfo(info);
  return input;
}

static void read_tensor(OrtValue* value, const char* path) {
  void* data;
  size_t bytes;
  check(ort->GetTensorMutableData(value, &data));
  check(ort->GetTensorSizeInBytes(value, &bytes));
  FILE* file = fopen(path, "rb");
  if (!file) die("cannot open ", path);
  if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) die("wrong size: ", path);
  fclose(file);
}

static void write_tensor(OrtValue* value, const char* path) {
  void* data;
  size_t bytes;
  check(ort->GetTensorMutableData(value, &data));
  check(ort->GetTensorSizeInBytes(value, &bytes));
  FILE* file = fopen(path, "wb");
  if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file)) die("cannot write ", path);
}

int main(int argc, char** argv) {
  if (argc < FIRST_DIMENSION || argc > FIRST_DIMENSION + MAX_RANK) {
    die("usage: run_model PROVIDER.so MODEL.onnx INPUT.bin OUTPUT.bin DIMENSION...", "");
  }
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) die("ONNX Runtime is older than its headers", "");

  OrtEnv* env;
  OrtAllocator* host;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_model", &env));
  check(ort->GetAllocatorWithDefaultOptions(&host));
  OrtSession* session = open_session(env, argv[1], argv[2]);

  char *input_name, *output_name;
  check(ort->SessionGetInputName(session, 0, host, &input_name));
  check(ort->SessionGetOutputName(session, 0, host, &output_name));
  OrtValue* input = make_input(session, host, argv + FIRST_DIMENSION, argc - FIRST_DIMENSION);
  OrtValue* output = NULL;
  read_tensor(input, argv[3]);
  check(ort->Run(session, NULL, (const char* const*)&input_name, (const OrtValue* const*)&input, 1,
                 (const char* const*)&output_name, 1, &output));
  write_tensor(output, argv[4]);

  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  host->Free(host, output_name);
  host->Free(host, input_name);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
