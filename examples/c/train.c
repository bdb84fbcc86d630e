/* Train from an onnxbind bundle with onnxruntime's C API. Swift, Java and C# make the same calls.
 *
 *   python examples/digits.py bundle
 *   cc examples/c/train.c -I ORT/include -L ORT/lib -lonnxruntime -o train
 *   ./train bundle 200
 *
 * It takes batches from bundle/data.safetensors, prints each loss, and updates bundle/state.safetensors.
 * A run that fails or diverges leaves that file as it was.
 * To stay short it searches the JSON as text. A real program would use a JSON library.
 */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "onnxruntime_c_api.h"

enum { BATCH = 32, MOST_AXES = 8, API_VERSION = 17 };
enum { MOST_GROWTH = 1000 }; /* Of a batch's loss within a run. A loss below 1 counts as 1. */
enum { FLOAT32 = 1, FLOAT16 = 10, FLOAT64 = 11, BFLOAT16 = 16 };

/* By ONNX's type number: the name in a safetensors file, and the bytes of an element. */
static const struct { const char *name; size_t width; } TYPES[] = {
    [1] = {"F32", 4}, [2] = {"U8", 1},   [3] = {"I8", 1},    [4] = {"U16", 2},  [5] = {"I16", 2},
    [6] = {"I32", 4}, [7] = {"I64", 8},  [9] = {"BOOL", 1},  [10] = {"F16", 2}, [11] = {"F64", 8},
    [12] = {"U32", 4}, [13] = {"U64", 8}, [16] = {"BF16", 2},
};

typedef struct { const char *path; char *bytes; size_t size; } File;
/* A tensor in a safetensors file. */
typedef struct { char *data; size_t bytes, rank; int64_t shape[MOST_AXES]; int type; } Entry;

/* The step's graph. Each input is a part of the state or of the batch, or the rate. */
typedef struct {
    const char *path;
    OrtSession *session;
    OrtMemoryInfo *cpu;
    size_t input_count, output_count;
    char **inputs, **outputs;
    int *is_batch;
} Graph;
/* Which rows of the data a batch has. */
typedef struct { int64_t first, count; } Rows;

static const OrtApi *ort;
static char note[96]; /* It ends any message during a step, and names the batch's rows. */

static _Noreturn void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fprintf(stderr, "%s\n", note);
    exit(1);
}

static void check_in(const char *subject, OrtStatus *status) {
    if (status) fail("%s: %s", subject, ort->GetErrorMessage(status));
}

static void check(OrtStatus *status) { check_in("onnxruntime", status); }

static const char *path_of(const char *folder, const char *name) {
    char *path = malloc(strlen(folder) + strlen(name) + 2);
    sprintf(path, "%s/%s", folder, name);
    return path;
}

static File read_file(const char *path) {
    FILE *stream = fopen(path, "rb");
    if (!stream || fseek(stream, 0, SEEK_END)) fail("%s: cannot be read", path);
    File file = {path, NULL, (size_t)ftell(stream)};
    file.bytes = calloc(file.size + 9, 1);
    rewind(stream);
    if (!file.bytes || fread(file.bytes, 1, file.size, stream) != file.size) fail("%s: cannot be read", path);
    fclose(stream);
    return file;
}

/* The first value of "key" in JSON that starts with one of the characters in `starts`, or NULL. */
static char *value_of(char *json, const char *key, const char *starts) {
    size_t length = strlen(key);
    for (char *at = strstr(json, key); at; at = strstr(at + 1, key)) {
        if (at == json || at[-1] != '"' || strncmp(at + length, "\":", 2)) continue;
        char *value = at + length + 2;
        value += strspn(value, " ");
        if (*value && strchr(starts, *value)) return value;
    }
    return NULL;
}

/* ONNX's number for the type whose name starts this text and ends in a quote, or 0. */
static int type_named(const char *text) {
    for (size_t code = 1; code < sizeof TYPES / sizeof *TYPES; code++) {
        const char *name = TYPES[code].name;
        if (name && !strncmp(text, name, strlen(name)) && text[strlen(name)] == '"') return code;
    }
    return 0;
}

/* A safetensors file is the length of a header, the header in JSON, and the data. */
static int find(File file, const char *name, Entry *entry) {
    uint64_t header;
    memcpy(&header, file.bytes, 8);
    if (file.size < 8 || header > file.size - 8)
        fail("%s: not a safetensors file, or one that is cut short", file.path);
    char *body = file.bytes + 8 + header;
    char *json = value_of(file.bytes + 8, name, "{");
    if (!json || json > body) return 0;
    char *dtype = value_of(json, "dtype", "\"");
    char *shape = value_of(json, "shape", "[");
    char *offsets = value_of(json, "data_offsets", "[");
    if (!dtype || !shape || !offsets) fail("%s: the entry of '%s' is damaged", file.path, name);

    size_t from = strtoull(offsets + 1, &offsets, 10);
    size_t to = strtoull(offsets + 1, NULL, 10);
    if (from > to || to > file.size - 8 - header)
        fail("%s: it is cut short, and lacks the end of '%s'", file.path, name);
    *entry = (Entry){.data = body + from, .bytes = to - from, .type = type_named(dtype + 1)};
    int length = strcspn(dtype + 1, "\"");
    if (!entry->type) fail("%s: '%s' has the type %.*s, which is not supported", file.path, name, length, dtype + 1);
    size_t bytes = TYPES[entry->type].width;
    while (*shape != ']' && shape[1] != ']' && entry->rank < MOST_AXES) {
        entry->shape[entry->rank] = strtoll(shape + 1, &shape, 10);
        bytes *= entry->shape[entry->rank++];
    }
    if (bytes != entry->bytes) fail("%s: the shape of '%s' does not fill its bytes", file.path, name);
    return 1;
}

static Entry batch_of(Entry whole, Rows rows) {
    if (whole.rank == 0) return whole;
    size_t row = whole.bytes / whole.shape[0];
    whole.shape[0] = rows.count;
    whole.data += rows.first * row;
    whole.bytes = rows.count * row;
    return whole;
}

/* The size at which the graph fixes an input's first axis, or 0. */
static int64_t fixed_size_of(OrtSession *session, size_t input) {
    OrtTypeInfo *type;
    const OrtTensorTypeAndShapeInfo *info;
    int64_t size = 0;
    check(ort->SessionGetInputTypeInfo(session, input, &type));
    check(ort->CastTypeInfoToTensorInfo(type, &info));
    if (info) check(ort->GetDimensions(info, &size, 1));
    ort->ReleaseTypeInfo(type);
    return size > 0 ? size : 0;
}

/* The value of one float. An element of any other type gives 0. */
static double number_at(const char *element, int type) {
    union { double f64; float f32; uint32_t u32; uint16_t u16; } value = {0};
    memcpy(&value, element, TYPES[type].width);
    if (type == FLOAT64) return value.f64;
    if (type == FLOAT32) return value.f32;
    uint32_t bits = value.u16;
    if (type == BFLOAT16) {
        value.u32 = bits << 16;
        return value.f32;
    }
    if (type != FLOAT16) return 0;
    /* Put the exponent and the fraction where a float32 has them. The exponents' biases differ by 112. */
    value.u32 = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) value.u32 |= 0x7f800000;
    return value.f32 * 0x1p112;
}

/* Whether `next` has a NaN, or an infinity that was not there before, as one in a mask is. */
static int has_diverged(const char *next, Entry before) {
    for (size_t at = 0; at < before.bytes; at += TYPES[before.type].width) {
        double number = number_at(next + at, before.type);
        if (!isfinite(number) && number != number_at(before.data + at, before.type)) return 1;
    }
    return 0;
}

static double loss_of(OrtValue *result) {
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    void *elements;
    check(ort->GetTensorTypeAndShape(result, &info));
    check(ort->GetTensorElementType(info, &type));
    ort->ReleaseTensorTypeAndShapeInfo(info);
    check(ort->GetTensorMutableData(result, &elements));
    return number_at(elements, type);
}

/* Runs the graph on these rows, and gives the loss. The caller releases the `results`. */
static double run(Graph graph, const Entry *sources, Rows rows, OrtValue **results) {
    OrtValue *feeds[graph.input_count];
    for (size_t i = 0; i < graph.input_count; i++) {
        Entry e = graph.is_batch[i] ? batch_of(sources[i], rows) : sources[i];
        check(ort->CreateTensorWithDataAsOrtValue(graph.cpu, e.data, e.bytes, e.shape, e.rank, e.type, &feeds[i]));
    }
    memset(results, 0, graph.output_count * sizeof *results);
    check_in(graph.path, ort->Run(graph.session, NULL, (const char *const *)graph.inputs,
                                  (const OrtValue *const *)feeds, graph.input_count,
                                  (const char *const *)graph.outputs, graph.output_count, results));
    for (size_t i = 0; i < graph.input_count; i++) ort->ReleaseValue(feeds[i]);
    return loss_of(results[0]);
}

/* The loss of a step that changes nothing. */
static double trial_loss(Graph graph, const Entry *sources, Rows rows) {
    OrtValue *result;
    graph.output_count = 1;
    double loss = run(graph, sources, rows, &result);
    ort->ReleaseValue(result);
    return loss;
}

static int has_blown_up(double loss, double before) {
    return !isfinite(loss) || (loss > MOST_GROWTH && loss > MOST_GROWTH * fabs(before));
}

/* Fails if `loss` is far above what the state at the `start` gives on these rows, which may just be hard ones. */
static void check_loss(Graph graph, const Entry *start, Rows rows, double loss, const char *subject) {
    double before = trial_loss(graph, start, rows);
    if (isfinite(before) && has_blown_up(loss, before))
        fail("%s: the training has diverged: the loss of a batch went from %.3g to %.3g", subject, before, loss);
    if (!isfinite(loss)) fail("%s: the loss is %f", subject, loss);
}

/* Replaces the file in one move, if it still has the bytes that it had `before`. */
static void save(File state, File before) {
    char draft[strlen(state.path) + 32];
    sprintf(draft, "%s.%ld", state.path, (long)getpid());
    FILE *stream = fopen(draft, "wb");
    int is_written = stream && fwrite(state.bytes, 1, state.size, stream) == state.size;
    if (!is_written || fflush(stream) || fsync(fileno(stream)) || fclose(stream)) {
        remove(draft);
        fail("%s: cannot be written", state.path);
    }
    File now = read_file(state.path);
    if (now.size != before.size || memcmp(now.bytes, before.bytes, now.size))
        fail("%s: another program has changed it, so this run's state is in %s", state.path, draft);
    if (rename(draft, state.path)) fail("%s: cannot be replaced, so this run's state is in %s", state.path, draft);
}

int main(int count, char **arguments) {
    if (count != 3 || !*arguments[2] || arguments[2][strspn(arguments[2], "0123456789")]) {
        fputs("usage: train BUNDLE STEPS, where STEPS is a whole number such as 200\n", stderr);
        return 2;
    }
    const char *folder = arguments[1];
    File manifest = read_file(path_of(folder, "manifest.json"));
    File data = read_file(path_of(folder, "data.safetensors"));
    File before = read_file(path_of(folder, "state.safetensors"));
    File state = before;
    state.bytes = memcpy(malloc(before.size + 9), before.bytes, before.size + 9);

    const char *format = value_of(manifest.bytes, "format", "0123456789");
    const char *rate_text = value_of(manifest.bytes, "learning_rate", "0123456789");
    if (!format || atoi(format) != 1 || !rate_text || !strchr(rate_text, '}'))
        fail("%s: expected a whole manifest of bundle format 1", manifest.path);
    float rate = strtof(rate_text, NULL);
    Entry counter;
    int64_t first;
    if (!find(state, "optimizer/step", &counter) || counter.bytes != sizeof first)
        fail("%s: it has no count of steps", state.path);
    memcpy(&first, counter.data, sizeof first);
    if (first < 0) fail("%s: its count of steps is negative", state.path);

    OrtEnv *environment;
    OrtSession *session;
    OrtAllocator *allocator;
    OrtMemoryInfo *cpu;
    size_t input_count, output_count;
    const char *graph = path_of(folder, "step.onnx");
    ort = OrtGetApiBase()->GetApi(API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "train", &environment));
    check(ort->DisableTelemetryEvents(environment));
    check_in(graph, ort->CreateSession(environment, graph, NULL, &session));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
    check(ort->SessionGetInputCount(session, &input_count));
    check(ort->SessionGetOutputCount(session, &output_count));

    /* Each input is the rate, a part of the state, or a part of the batch. */
    char *inputs[input_count], *outputs[output_count];
    Entry sources[input_count], start[input_count], homes[output_count];
    int is_batch[input_count];
    int64_t rows = 0, fixed_size = 0;
    for (size_t i = 0; i < input_count; i++) {
        check(ort->SessionGetInputName(session, i, allocator, &inputs[i]));
        sources[i] = (Entry){.data = (char *)&rate, .bytes = sizeof rate, .type = FLOAT32};
        is_batch[i] = strcmp(inputs[i], "learning_rate") && !find(state, inputs[i], &sources[i]);
        if (!is_batch[i]) continue;
        if (!find(data, inputs[i], &sources[i])) fail("neither %s nor %s has '%s'", state.path, data.path, inputs[i]);
        if (sources[i].rank == 0) continue;
        if (!fixed_size) fixed_size = fixed_size_of(session, i);
        if (rows == 0) rows = sources[i].shape[0];
        if (rows == 0) fail("%s: it has no rows", data.path);
        if (rows != sources[i].shape[0]) fail("%s: its tensors differ in their numbers of rows", data.path);
    }
    if (rows < fixed_size)
        fail("%s: it has %lld rows, and the model takes batches of %lld", data.path, (long long)rows,
             (long long)fixed_size);
    /* A model with a fixed batch size cannot take the rows that are left over. */
    if (fixed_size) rows -= rows % fixed_size;
    if (rows == 0) rows = 1; /* The batch has only scalars. */
    int64_t size = fixed_size ? fixed_size : BATCH;
    int64_t batch_count = (rows + size - 1) / size;
    /* Steps write over `state`, and `before` keeps what they began with. */
    for (size_t i = 0; i < input_count; i++) {
        if (!find(before, inputs[i], &start[i])) start[i] = sources[i];
    }
    /* The loss is the first output. The manifest tells which input each of the others replaces. */
    for (size_t i = 0; i < output_count; i++) {
        check(ort->SessionGetOutputName(session, i, allocator, &outputs[i]));
        if (i == 0) continue;
        char name[1024];
        const char *quoted = value_of(manifest.bytes, outputs[i], "\"");
        if (!quoted || sscanf(quoted, "\"%1023[^\"]", name) != 1 || !find(state, name, &homes[i]))
            fail("%s: '%s' is no part of the state", manifest.path, outputs[i]);
    }

    Graph stepper = {graph, session, cpu, input_count, output_count, inputs, outputs, is_batch};
    Rows first_rows = {0};
    double first_loss = 0;
    char subject[64];
    long steps = atol(arguments[2]);
    for (long long step = first; step - first < steps; step++) {
        Rows batch = {step % batch_count * size, size};
        if (batch.first + size > rows) batch.count = rows - batch.first;
        sprintf(subject, "step %lld failed", step + 1);
        sprintf(note, " (rows %lld to %lld of data.safetensors)", (long long)batch.first,
                (long long)(batch.first + batch.count - 1));
        OrtValue *results[output_count];
        double loss = run(stepper, sources, batch, results);
        if (has_blown_up(loss, first_loss)) check_loss(stepper, start, batch, loss, subject);
        /* A loss of 0 may be that of a batch whose labels are all ignored, which shows nothing about the weights. */
        if (first_loss == 0) {
            first_rows = batch;
            first_loss = loss;
        }
        for (size_t i = 1; i < output_count; i++) {
            void *elements;
            check(ort->GetTensorMutableData(results[i], &elements));
            if (has_diverged(elements, homes[i])) fail("%s: '%s' would not be finite", subject, outputs[i]);
            memcpy(homes[i].data, elements, homes[i].bytes);
        }
        printf("%.7f\n", loss);
        for (size_t i = 0; i < output_count; i++) ort->ReleaseValue(results[i]);
    }
    note[0] = 0;

    /* No step has run the last weights. */
    if (steps > 0) {
        sprintf(subject, "after step %lld", (long long)first + steps);
        check_loss(stepper, start, first_rows, trial_loss(stepper, sources, first_rows), subject);
    }
    save(state, before);
    ort->ReleaseSession(session);
    ort->ReleaseMemoryInfo(cpu);
    ort->ReleaseEnv(environment);
    return 0;
}
