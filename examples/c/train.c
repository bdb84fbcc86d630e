/* Train from an onnxbind bundle with onnxruntime's C API. Swift, Java and C# make the same calls.
 *
 *   python examples/digits.py bundle
 *   cc examples/c/train.c -I ORT/include -L ORT/lib -lonnxruntime -o train
 *   ./train bundle 200
 *
 * It takes batches from bundle/data.safetensors, prints each loss, and updates bundle/state.safetensors.
 * To stay short it searches the JSON as text. A real program would use a JSON library.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

enum { BATCH = 32, MOST_AXES = 8, API_VERSION = 17 };

typedef struct { char *bytes; size_t size; } File;
/* A tensor in a safetensors file. `rows` is the size of its first axis. */
typedef struct { char *data; size_t bytes, rank; int64_t shape[MOST_AXES], rows; ONNXTensorElementDataType type; } Entry;

static const OrtApi *ort;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check(OrtStatus *status) {
    if (status) fail("onnxruntime", ort->GetErrorMessage(status));
}

static const char *path_of(const char *folder, const char *name) {
    char *path = malloc(strlen(folder) + strlen(name) + 2);
    sprintf(path, "%s/%s", folder, name);
    return path;
}

static File read_file(const char *path) {
    FILE *stream = fopen(path, "rb");
    if (!stream || fseek(stream, 0, SEEK_END)) fail(path, "cannot be read");
    File file = {NULL, (size_t)ftell(stream)};
    file.bytes = calloc(file.size + 9, 1);
    rewind(stream);
    if (!file.bytes || fread(file.bytes, 1, file.size, stream) != file.size) fail(path, "cannot be read");
    fclose(stream);
    return file;
}

/* What follows "key": in JSON, or NULL. */
static char *after_key(const char *json, const char *key) {
    size_t length = strlen(key);
    for (char *at = strstr(json, key); at; at = strstr(at + 1, key))
        if (at > json && at[-1] == '"' && !strncmp(at + length, "\":", 2)) return at + length + 2;
    return NULL;
}

static ONNXTensorElementDataType type_named(const char *quoted) {
    /* In the order of ONNX's type numbers. */
    static const char *names[] = {"", "F32", "U8", "I8", "U16", "I16", "I32", "I64", "", "BOOL", "F16", "F64"};
    for (size_t code = 1; code < sizeof names / sizeof *names; code++)
        if (*names[code] && !strncmp(quoted + 1, names[code], strlen(names[code]))) return code;
    fail("a tensor", "its type is not supported");
    return 0;
}

/* A safetensors file is the length of a header, the header in JSON, and the data. */
static int find(File file, const char *name, Entry *entry) {
    uint64_t header;
    memcpy(&header, file.bytes, 8);
    char *json = after_key(file.bytes + 8, name), *next;
    if (!json || (uint64_t)(json - file.bytes) > header + 8) return 0;
    size_t from = strtoull(after_key(json, "data_offsets") + 1, &next, 10), to = strtoull(next + 1, NULL, 10);
    if (from > to || 8 + header + to > file.size) fail(name, "its file is cut short");
    *entry = (Entry){.data = file.bytes + 8 + header + from, .bytes = to - from};
    entry->type = type_named(after_key(json, "dtype"));
    for (next = after_key(json, "shape"); *next != ']' && next[1] != ']' && entry->rank < MOST_AXES;)
        entry->shape[entry->rank++] = strtoll(next + 1, &next, 10);
    entry->rows = entry->shape[0];
    return 1;
}

static Entry batch_of(Entry whole, long step) {
    int64_t first = step % ((whole.rows + BATCH - 1) / BATCH) * BATCH;
    size_t row = whole.bytes / whole.rows;
    whole.shape[0] = whole.rows - first < BATCH ? whole.rows - first : BATCH;
    whole.data += first * row;
    whole.bytes = whole.shape[0] * row;
    return whole;
}

int main(int count, char **arguments) {
    if (count != 3) fail("usage", "train BUNDLE STEPS");
    const char *folder = arguments[1], *state_path = path_of(folder, "state.safetensors");
    File manifest = read_file(path_of(folder, "manifest.json"));
    File state = read_file(state_path), data = read_file(path_of(folder, "data.safetensors"));
    const char *format = after_key(manifest.bytes, "format");
    if (!format || atoi(format) != 1) fail("manifest.json", "expected bundle format 1");
    float rate = strtof(after_key(manifest.bytes, "learning_rate"), NULL);

    OrtEnv *environment;
    OrtSession *session;
    OrtAllocator *allocator;
    OrtMemoryInfo *cpu;
    size_t input_count, output_count;
    ort = OrtGetApiBase()->GetApi(API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "train", &environment));
    check(ort->DisableTelemetryEvents(environment));
    check(ort->CreateSession(environment, path_of(folder, "step.onnx"), NULL, &session));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
    check(ort->SessionGetInputCount(session, &input_count));
    check(ort->SessionGetOutputCount(session, &output_count));

    /* Each input is the rate, a part of the state, or a part of the batch. */
    char *inputs[input_count], *outputs[output_count];
    Entry sources[input_count], homes[output_count];
    int is_batch[input_count];
    for (size_t i = 0; i < input_count; i++) {
        check(ort->SessionGetInputName(session, i, allocator, &inputs[i]));
        sources[i] = (Entry){.data = (char *)&rate, .bytes = sizeof rate, .type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT};
        is_batch[i] = strcmp(inputs[i], "learning_rate") && !find(state, inputs[i], &sources[i]);
        if (is_batch[i] && !find(data, inputs[i], &sources[i])) fail(inputs[i], "no file has this input");
    }
    /* The loss is the first output. The manifest tells which input each of the others replaces. */
    for (size_t i = 0; i < output_count; i++) {
        char name[1024], *pair;
        check(ort->SessionGetOutputName(session, i, allocator, &outputs[i]));
        if (i == 0) continue;
        pair = after_key(manifest.bytes, outputs[i]);
        if (!pair || sscanf(pair, " \"%1023[^\"]", name) != 1 || !find(state, name, &homes[i]))
            fail(outputs[i], "it is no part of the state");
    }

    for (long step = 0; step < atol(arguments[2]); step++) {
        OrtValue *feeds[input_count], *results[output_count];
        memset(results, 0, sizeof results);
        for (size_t i = 0; i < input_count; i++) {
            Entry e = is_batch[i] ? batch_of(sources[i], step) : sources[i];
            check(ort->CreateTensorWithDataAsOrtValue(cpu, e.data, e.bytes, e.shape, e.rank, e.type, &feeds[i]));
        }
        check(ort->Run(session, NULL, (const char *const *)inputs, (const OrtValue *const *)feeds, input_count,
                       (const char *const *)outputs, output_count, results));
        for (size_t i = 0; i < output_count; i++) {
            void *elements;
            check(ort->GetTensorMutableData(results[i], &elements));
            if (i == 0) printf("%.7f\n", *(float *)elements);
            else memcpy(homes[i].data, elements, homes[i].bytes);
            ort->ReleaseValue(results[i]);
        }
        for (size_t i = 0; i < input_count; i++) ort->ReleaseValue(feeds[i]);
    }

    const char *draft = path_of(folder, "state.safetensors.new");
    FILE *stream = fopen(draft, "wb");
    if (!stream || fwrite(state.bytes, 1, state.size, stream) != state.size || fclose(stream) || rename(draft, state_path))
        fail(state_path, "cannot be written");
    ort->ReleaseSession(session);
    ort->ReleaseMemoryInfo(cpu);
    ort->ReleaseEnv(environment);
    return 0;
}
