/* The Python module. It takes plain buffers, so it depends neither on torch nor on NumPy, and it checks their sizes.
 * _kernels.pyi describes each function. */

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "encoder.h"
#include "screen.h"

#define NETWORK "impala.native.Network"
#define RECORDING "impala.native.Recording"

/* A network's shapes, and the kernels that compute it. */
typedef struct {
    Network network;
    const Kernels *kernels;
} Plan;

/* A forward pass over some columns of a [T, B] batch of images. */
typedef struct {
    Plan plan;
    Tape tape;
    Py_ssize_t steps;
    Py_ssize_t width;
    Py_ssize_t first_column;
    Py_ssize_t end_column;
} Recording;

static bool require(bool holds, const char *message) {
    if (!holds) {
        PyErr_SetString(PyExc_ValueError, message);
    }
    return holds;
}

static bool has_floats(const Py_buffer *buffer, size_t count) {
    return (size_t)buffer->len == count * sizeof(float);
}

static void release(Py_buffer *buffers, int count) {
    for (int n = 0; n < count; n++) {
        PyBuffer_Release(&buffers[n]);
    }
}

/* Return zeros that start on a cache line, or NULL. */
static float *aligned_zeros(size_t count) {
    const size_t bytes = (count * sizeof(float) + 63) / 64 * 64;
    float *numbers = aligned_alloc(64, bytes);
    return numbers ? memset(numbers, 0, bytes) : NULL;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    const Kernels *found[MAX_KERNELS];
    const int count = supported_kernels(found);
    PyObject *names = PyTuple_New(count);
    for (int n = 0; names && n < count; n++) {
        PyObject *name = PyUnicode_FromString(found[n]->name);
        if (!name || PyTuple_SetItem(names, n, name) < 0) {
            Py_CLEAR(names);
        }
    }
    return names;
}

static const Kernels *find_kernels(const char *name) {
    const Kernels *found[MAX_KERNELS];
    const int count = supported_kernels(found);
    for (int n = 0; n < count; n++) {
        if (strcmp(found[n]->name, name) == 0) {
            return found[n];
        }
    }
    return NULL;
}

static void free_plan(PyObject *capsule) {
    free(PyCapsule_GetPointer(capsule, NETWORK));
}

static PyObject *plan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int side;
    PyObject *layers;
    const char *instruction_set;
    if (!PyArg_ParseTuple(arguments, "iO!s", &side, &PyList_Type, &layers, &instruction_set)) {
        return NULL;
    }
    const Py_ssize_t depth = PyList_Size(layers);
    if (!require(depth <= MAX_LAYERS, "there are too many layers")) {
        return NULL;
    }
    int shapes[MAX_LAYERS][3] = {{0}};
    for (Py_ssize_t n = 0; n < depth; n++) {
        if (!PyArg_ParseTuple(PyList_GetItem(layers, n), "iii", &shapes[n][0], &shapes[n][1], &shapes[n][2])) {
            return NULL;
        }
    }

    Plan made = {.kernels = find_kernels(instruction_set)};
    if (!require(made.kernels != NULL, "this CPU lacks that instruction set") ||
        !require(plan_network(&made.network, side, (int)depth, (const int(*)[3])shapes), "the layers do not fit")) {
        return NULL;
    }
    Plan *kept = malloc(sizeof made);
    if (!kept) {
        return PyErr_NoMemory();
    }
    *kept = made;
    PyObject *capsule = PyCapsule_New(kept, NETWORK, free_plan);
    if (!capsule) {
        free(kept);
        return NULL;
    }
    const Py_ssize_t features = (Py_ssize_t)made.network.feature_count;
    return Py_BuildValue("Nnn", capsule, features, (Py_ssize_t)(2 * made.network.unit_count));
}

/* The buffers that `forward` and `step` both start with. */
enum { PARAMETERS, MEAN, SCALE, IMAGES, FEATURES, SHARED_BUFFERS };

/* Copy a plan and point it at its weights. Return the number of images, or -1 with an exception set. */
static Py_ssize_t bind(Plan *bound, PyObject *capsule, const Py_buffer *buffers, float limit) {
    const Plan *planned = PyCapsule_GetPointer(capsule, NETWORK);
    if (!planned) {
        return -1;
    }
    *bound = *planned;
    Network *network = &bound->network;
    network->parameters = buffers[PARAMETERS].buf;
    network->mean = buffers[MEAN].buf;
    network->scale = buffers[SCALE].buf;
    network->limit = limit;

    const size_t count = (size_t)buffers[IMAGES].len / network->image_bytes;
    const bool fits = has_floats(&buffers[PARAMETERS], network->parameter_count) &&
                      has_floats(&buffers[MEAN], network->image_bytes) &&
                      has_floats(&buffers[SCALE], network->image_bytes) &&
                      (size_t)buffers[IMAGES].len == count * network->image_bytes &&
                      has_floats(&buffers[FEATURES], count * network->feature_count);
    return require(fits, "a buffer has the wrong size") ? (Py_ssize_t)count : -1;
}

/* The columns are chained, each after the one before, because the screens of one game have most of their bytes alike. */
static bool record(Recording *recording, const uint8_t *images, float *features) {
    const Network *network = &recording->plan.network;
    float *numbers = aligned_zeros(2 * network->unit_count);
    uint8_t *marks = malloc(network->place_count);
    bool has_memory = numbers && marks;
    const uint8_t *previous = NULL;
    for (Py_ssize_t column = recording->first_column; has_memory && column < recording->end_column; column++) {
        const Memory memory = {numbers, numbers + network->unit_count};
        for (Py_ssize_t t = 0; t < recording->steps; t++) {
            has_memory = reserve_image(&recording->tape, network);
            if (!has_memory) {
                break;
            }
            const size_t index = (size_t)(t * recording->width + column);
            const uint8_t *image = images + index * network->image_bytes;
            recording->plan.kernels->advance(network, memory, marks, previous, image, &recording->tape);
            read_features(network, memory, true, features + index * network->feature_count);
            previous = image;
        }
    }
    free(numbers);
    free(marks);
    return has_memory;
}

static void free_recording(PyObject *capsule) {
    Recording *recording = PyCapsule_GetPointer(capsule, RECORDING);
    free_tape(&recording->tape);
    free(recording);
}

static PyObject *forward_buffers(PyObject *capsule, const Py_buffer *buffers, float limit, Recording shape) {
    const Py_ssize_t count = bind(&shape.plan, capsule, buffers, limit);
    const bool has_columns = 0 <= shape.first_column && shape.first_column < shape.end_column;
    if (count < 0 || !require(has_columns && shape.end_column <= shape.width && count % shape.width == 0,
                              "the columns are not those of the images")) {
        return NULL;
    }
    Recording *recording = malloc(sizeof shape);
    if (!recording) {
        return PyErr_NoMemory();
    }
    *recording = shape;
    recording->steps = count / shape.width;
    PyObject *result = PyCapsule_New(recording, RECORDING, free_recording);
    if (!result) {
        free(recording);
        return NULL;
    }

    PyThreadState *thread = PyEval_SaveThread();
    const bool has_memory = record(recording, buffers[IMAGES].buf, buffers[FEATURES].buf);
    PyEval_RestoreThread(thread);
    if (!has_memory) {
        Py_DECREF(result);
        return PyErr_NoMemory();
    }
    return result;
}

static PyObject *forward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    Py_buffer b[SHARED_BUFFERS];
    float limit;
    Recording shape = {0};
    if (!PyArg_ParseTuple(arguments, "Oy*y*y*fy*w*nnn", &capsule, &b[PARAMETERS], &b[MEAN], &b[SCALE], &limit,
                          &b[IMAGES], &b[FEATURES], &shape.width, &shape.first_column, &shape.end_column)) {
        return NULL;
    }
    PyObject *result = forward_buffers(capsule, b, limit, shape);
    release(b, SHARED_BUFFERS);
    return result;
}

static bool replay(const Recording *recording, const Network *network, const float *features,
                   const float *of_features, float *of_parameters) {
    float *numbers = aligned_zeros(2 * network->unit_count);
    if (!numbers) {
        return false;
    }
    const Gradients gradients = {numbers, numbers + network->unit_count, of_parameters};
    Tape tape = recording->tape; /* Only this copy's counts go down, so the recording can be used again. */
    for (Py_ssize_t column = recording->end_column - 1; column >= recording->first_column; column--) {
        for (Py_ssize_t t = recording->steps - 1; t >= 0; t--) {
            const size_t at = (size_t)(t * recording->width + column) * network->feature_count;
            recording->plan.kernels->retreat(network, gradients, features + at, of_features + at, &tape);
        }
    }
    add_bias_gradients(network, gradients);
    free(numbers);
    return true;
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { WEIGHTS, OUTPUTS, OF_OUTPUTS, OF_WEIGHTS, BUFFERS };
    PyObject *capsule;
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "Oy*y*y*w*", &capsule, &b[WEIGHTS], &b[OUTPUTS], &b[OF_OUTPUTS], &b[OF_WEIGHTS])) {
        return NULL;
    }
    PyObject *result = NULL;
    const Recording *recording = PyCapsule_GetPointer(capsule, RECORDING);
    if (recording) {
        Network network = recording->plan.network;
        network.parameters = b[WEIGHTS].buf;
        const size_t features = (size_t)(recording->steps * recording->width) * network.feature_count;
        const bool fits = has_floats(&b[WEIGHTS], network.parameter_count) && has_floats(&b[OUTPUTS], features) &&
                          has_floats(&b[OF_WEIGHTS], network.parameter_count) && has_floats(&b[OF_OUTPUTS], features);
        if (require(fits, "a buffer has the wrong size")) {
            PyThreadState *thread = PyEval_SaveThread();
            const bool has_memory = replay(recording, &network, b[OUTPUTS].buf, b[OF_OUTPUTS].buf, b[OF_WEIGHTS].buf);
            PyEval_RestoreThread(thread);
            result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
        }
    }
    release(b, BUFFERS);
    return result;
}

/* When starting afresh, each env after the first starts from its neighbour, which is cheaper than from nothing. */
static bool step_envs(const Plan *bound, size_t envs, bool is_fresh, const uint8_t *images, uint8_t *previous_images,
                      float *memories, float *features) {
    const Network *network = &bound->network;
    const size_t memory_size = 2 * network->unit_count;
    Tape tape = {0};
    uint8_t *marks = malloc(network->place_count);
    const bool has_memory = marks && reserve_image(&tape, network);
    for (size_t env = 0; has_memory && env < envs; env++) {
        const uint8_t *image = images + env * network->image_bytes;
        const uint8_t *previous = previous_images + env * network->image_bytes;
        float *numbers = memories + env * memory_size;
        if (is_fresh && env == 0) {
            previous = NULL;
        } else if (is_fresh) {
            previous = image - network->image_bytes;
            memcpy(numbers, numbers - memory_size, memory_size * sizeof(float));
        }
        const Memory memory = {numbers, numbers + network->unit_count};
        tape.change_count = 0;
        tape.cell_count = 0;
        bound->kernels->advance(network, memory, marks, previous, image, &tape);
        read_features(network, memory, false, features + env * network->feature_count);
        memcpy(previous_images + env * network->image_bytes, image, network->image_bytes);
    }
    free_tape(&tape);
    free(marks);
    return has_memory;
}

static PyObject *step(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { PREVIOUS = SHARED_BUFFERS, MEMORIES, BUFFERS };
    PyObject *capsule;
    Py_buffer b[BUFFERS];
    float limit;
    int is_fresh;
    if (!PyArg_ParseTuple(arguments, "Oy*y*y*fy*w*w*w*p", &capsule, &b[PARAMETERS], &b[MEAN], &b[SCALE], &limit,
                          &b[IMAGES], &b[FEATURES], &b[PREVIOUS], &b[MEMORIES], &is_fresh)) {
        return NULL;
    }
    PyObject *result = NULL;
    Plan bound;
    const Py_ssize_t envs = bind(&bound, capsule, b, limit);
    if (envs >= 0) {
        const size_t memory_size = (size_t)envs * 2 * bound.network.unit_count;
        const bool fits = b[PREVIOUS].len == b[IMAGES].len && has_floats(&b[MEMORIES], memory_size);
        if (require(fits, "a buffer has the wrong size")) {
            const bool has_memory = step_envs(&bound, (size_t)envs, is_fresh, b[IMAGES].buf, b[PREVIOUS].buf,
                                              b[MEMORIES].buf, b[FEATURES].buf);
            result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
        }
    }
    release(b, BUFFERS);
    return result;
}

static PyObject *to_grey(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { SCREEN, PALETTE, PREVIOUS, GREY, BUFFERS };
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*", &b[SCREEN], &b[PALETTE], &b[PREVIOUS], &b[GREY])) {
        return NULL;
    }
    const Py_ssize_t height = b[SCREEN].len / SCREEN_WIDTH;
    const bool fits = height <= MAX_SCREEN_HEIGHT && b[SCREEN].len == height * SCREEN_WIDTH &&
                      b[PREVIOUS].len == b[SCREEN].len && b[GREY].len == b[SCREEN].len &&
                      b[PALETTE].len == 256 * sizeof(int16_t);
    PyObject *result = NULL;
    if (require(fits, "a buffer has the wrong size")) {
        const bool is_done = screen_to_grey(b[SCREEN].buf, (int)height, b[PALETTE].buf, b[PREVIOUS].buf, b[GREY].buf);
        result = PyBool_FromLong(is_done);
    }
    release(b, BUFFERS);
    return result;
}

static PyObject *shrink(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { FIRST, SECOND, POOLED, FRAME, BUFFERS };
    Py_buffer b[BUFFERS];
    int side;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*i", &b[FIRST], &b[SECOND], &b[POOLED], &b[FRAME], &side)) {
        return NULL;
    }
    const Py_ssize_t height = b[POOLED].len / SCREEN_WIDTH;
    const bool fits = 0 < side && side <= SCREEN_WIDTH && 0 < height && height <= MAX_SCREEN_HEIGHT &&
                      b[POOLED].len == height * SCREEN_WIDTH && b[FIRST].len == b[POOLED].len &&
                      b[SECOND].len == b[POOLED].len && b[FRAME].len == side * side;
    if (require(fits, "a buffer has the wrong size")) {
        shrink_screen(b[FIRST].buf, b[SECOND].buf, (int)height, b[POOLED].buf, b[FRAME].buf, side);
    }
    release(b, BUFFERS);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"plan", plan, METH_VARARGS, NULL},
    {"forward", forward, METH_VARARGS, NULL},
    {"backward", backward, METH_VARARGS, NULL},
    {"step", step, METH_VARARGS, NULL},
    {"to_grey", to_grey, METH_VARARGS, NULL},
    {"shrink", shrink, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    return PyModule_Create(&definition);
}
