/* The Python module. It takes plain buffers, so it depends neither on torch nor on NumPy, and it checks their sizes.
 * _kernels.pyi describes each function. */

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "encoder.h"
#include "returns.h"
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
    int outputs;
    const char *instruction_set;
    if (!PyArg_ParseTuple(arguments, "iO!is", &side, &PyList_Type, &layers, &outputs, &instruction_set)) {
        return NULL;
    }
    const Py_ssize_t depth = PyList_Size(layers);
    if (!require(depth <= MAX_CONVOLUTIONS, "there are too many layers")) {
        return NULL;
    }
    int shapes[MAX_CONVOLUTIONS][3] = {{0}};
    for (Py_ssize_t n = 0; n < depth; n++) {
        if (!PyArg_ParseTuple(PyList_GetItem(layers, n), "iii", &shapes[n][0], &shapes[n][1], &shapes[n][2])) {
            return NULL;
        }
    }

    Plan made = {.kernels = find_kernels(instruction_set)};
    const bool fits = plan_network(&made.network, side, (int)depth, (const int(*)[3])shapes, outputs);
    if (!require(made.kernels != NULL, "this CPU lacks that instruction set") ||
        !require(fits, "the layers do not fit")) {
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
    return Py_BuildValue("Nn", capsule, (Py_ssize_t)(2 * made.network.unit_count));
}

/* The buffers that `forward` and `step` both start with. */
enum { PARAMETERS, MEAN, SCALE, IMAGES, OUTPUTS, SHARED_BUFFERS };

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
                      has_floats(&buffers[OUTPUTS], count * network->output_count);
    return require(fits, "a buffer has the wrong size") ? (Py_ssize_t)count : -1;
}

static void add_numbers(float *restrict target, const float *restrict addend, size_t count) {
    for (size_t n = 0; n < count; n++) {
        target[n] += addend[n];
    }
}

/* A recording's columns are chained, each after the one before, because the screens of one game are much alike. */
static size_t chain_length(const Recording *recording) {
    return (size_t)(recording->steps * (recording->end_column - recording->first_column));
}

/* Return the index, in the [T, B] batch, of one link of that chain. */
static size_t chained_image(const Recording *recording, size_t link) {
    const size_t steps = (size_t)recording->steps;
    return link % steps * (size_t)recording->width + (size_t)recording->first_column + link / steps;
}

static bool record(Recording *recording, const uint8_t *images, float *outputs) {
    const Network *network = &recording->plan.network;
    const size_t columns = network->output_count;
    float *numbers = aligned_zeros(2 * network->unit_count);
    if (!numbers) {
        return false;
    }
    const Memory memory = {numbers, numbers + network->unit_count};
    const uint8_t *previous = NULL;
    for (size_t link = 0; link < chain_length(recording); link++) {
        if (!reserve_image(&recording->tape, network)) {
            free(numbers);
            return false;
        }
        const size_t index = chained_image(recording, link);
        const uint8_t *image = images + index * network->image_bytes;
        recording->plan.kernels->advance(network, memory, previous, image, (uint32_t)index, &recording->tape);
        memset(outputs + index * columns, 0, columns * sizeof(float));
        previous = image;
    }
    free(numbers);

    recording->plan.kernels->apply_dense(network, &recording->tape, outputs);
    const float *before = network->parameters + network->layers[network->depth].bias_at;
    for (size_t link = 0; link < chain_length(recording); link++) {
        float *row = outputs + chained_image(recording, link) * columns;
        add_numbers(row, before, columns);
        before = row;
    }
    return true;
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
    const bool has_memory = record(recording, buffers[IMAGES].buf, buffers[OUTPUTS].buf);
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
                          &b[IMAGES], &b[OUTPUTS], &shape.width, &shape.first_column, &shape.end_column)) {
        return NULL;
    }
    PyObject *result = forward_buffers(capsule, b, limit, shape);
    release(b, SHARED_BUFFERS);
    return result;
}

static bool replay(const Recording *recording, const Network *network, const float *of_outputs, float *of_parameters) {
    const size_t columns = network->output_count;
    const size_t output_count = (size_t)(recording->steps * recording->width) * columns;
    float *numbers = aligned_zeros(2 * network->unit_count + output_count);
    float *of_deltas = malloc((recording->tape.delta_count + 1) * sizeof(float));
    const bool has_memory = numbers && of_deltas;
    if (has_memory) {
        const Gradients gradients = {
            .of_sums = numbers,
            .of_changes = numbers + network->unit_count,
            .of_outputs = numbers + 2 * network->unit_count,
            .of_deltas = of_deltas,
            .of_parameters = memset(of_parameters, 0, network->parameter_count * sizeof(float)),
        };
        /* The running sum of the outputs' gradients ends as the gradient of the dense layer's bias. */
        float *running_sum = of_parameters + network->layers[network->depth].bias_at;
        for (size_t link = chain_length(recording); link-- > 0;) {
            const size_t at = chained_image(recording, link) * columns;
            add_numbers(running_sum, of_outputs + at, columns);
            memcpy(gradients.of_outputs + at, running_sum, columns * sizeof(float));
        }
        recording->plan.kernels->retreat(network, &recording->tape, gradients);
        add_bias_gradients(network, gradients);
    }
    free(numbers);
    free(of_deltas);
    return has_memory;
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { WEIGHTS, OF_OUTPUTS, OF_WEIGHTS, BUFFERS };
    PyObject *capsule;
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "Oy*y*w*", &capsule, &b[WEIGHTS], &b[OF_OUTPUTS], &b[OF_WEIGHTS])) {
        return NULL;
    }
    PyObject *result = NULL;
    const Recording *recording = PyCapsule_GetPointer(capsule, RECORDING);
    if (recording) {
        Network network = recording->plan.network;
        network.parameters = b[WEIGHTS].buf;
        const size_t outputs = (size_t)(recording->steps * recording->width) * network.output_count;
        const bool fits = has_floats(&b[WEIGHTS], network.parameter_count) &&
                          has_floats(&b[OF_WEIGHTS], network.parameter_count) && has_floats(&b[OF_OUTPUTS], outputs);
        if (require(fits, "a buffer has the wrong size")) {
            PyThreadState *thread = PyEval_SaveThread();
            const bool has_memory = replay(recording, &network, b[OF_OUTPUTS].buf, b[OF_WEIGHTS].buf);
            PyEval_RestoreThread(thread);
            result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
        }
    }
    release(b, BUFFERS);
    return result;
}

/* When starting afresh, each env after the first starts from its neighbour, which is cheaper than from nothing. */
static bool step_envs(const Plan *bound, size_t envs, bool is_fresh, const uint8_t *images, uint8_t *previous_images,
                      float *memories, float *outputs) {
    const Network *network = &bound->network;
    const size_t memory_size = 2 * network->unit_count;
    const size_t columns = network->output_count;
    Tape tape = {0};
    for (size_t env = 0; env < envs; env++) {
        if (!reserve_image(&tape, network)) {
            free_tape(&tape);
            return false;
        }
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
        bound->kernels->advance(network, memory, previous, image, (uint32_t)env, &tape);
        memcpy(previous_images + env * network->image_bytes, image, network->image_bytes);
    }

    if (is_fresh) {
        memset(outputs, 0, envs * columns * sizeof(float));
    }
    bound->kernels->apply_dense(network, &tape, outputs);
    free_tape(&tape);
    const float *before = network->parameters + network->layers[network->depth].bias_at;
    for (size_t env = 0; is_fresh && env < envs; env++) {
        add_numbers(outputs + env * columns, before, columns);
        before = outputs + env * columns;
    }
    return true;
}

static PyObject *step(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { PREVIOUS = SHARED_BUFFERS, MEMORIES, BUFFERS };
    PyObject *capsule;
    Py_buffer b[BUFFERS];
    float limit;
    int is_fresh;
    if (!PyArg_ParseTuple(arguments, "Oy*y*y*fy*w*w*w*p", &capsule, &b[PARAMETERS], &b[MEAN], &b[SCALE], &limit,
                          &b[IMAGES], &b[OUTPUTS], &b[PREVIOUS], &b[MEMORIES], &is_fresh)) {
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
                                              b[MEMORIES].buf, b[OUTPUTS].buf);
            result = has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
        }
    }
    release(b, BUFFERS);
    return result;
}

static PyObject *transpose(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { SOURCE, TARGET, BUFFERS };
    Py_buffer b[BUFFERS];
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(arguments, "y*nw*", &b[SOURCE], &rows, &b[TARGET])) {
        return NULL;
    }
    const size_t columns = rows > 0 ? (size_t)(b[SOURCE].len / rows) / sizeof(float) : 0;
    const bool fits = rows > 0 && rows % PIECE == 0 && columns % PIECE == 0 &&
                      has_floats(&b[SOURCE], (size_t)rows * columns) && b[TARGET].len == b[SOURCE].len;
    if (require(fits, "a buffer has the wrong size")) {
        transpose_matrix(b[SOURCE].buf, (size_t)rows, columns, b[TARGET].buf);
    }
    release(b, BUFFERS);
    return fits ? Py_NewRef(Py_None) : NULL;
}

/* Work out a layer's sizes from its buffers. Return its kernels, or NULL with an exception set. */
static const Kernels *bind_layer(TanhLayer *layer, const char *instruction_set, const Py_buffer *x,
                                 const Py_buffer *weights, const Py_buffer *y, size_t units) {
    const Kernels *kernels = find_kernels(instruction_set);
    if (!require(kernels != NULL, "this CPU lacks that instruction set") ||
        !require(units > 0 && units % BLOCK == 0, "the layers do not fit")) {
        return NULL;
    }
    const size_t row_bytes = units * sizeof(float);
    *layer = (TanhLayer){x->buf, weights->buf, (size_t)y->len / row_bytes, (size_t)weights->len / row_bytes, units};
    const bool fits = has_floats(x, layer->rows * layer->inputs) && has_floats(weights, units * layer->inputs) &&
                      has_floats(y, layer->rows * units);
    return require(fits, "a buffer has the wrong size") ? kernels : NULL;
}

static PyObject *tanh_layer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { X, WEIGHTS, BIAS, Y, BUFFERS };
    const char *instruction_set;
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "sy*y*y*w*", &instruction_set, &b[X], &b[WEIGHTS], &b[BIAS], &b[Y])) {
        return NULL;
    }
    PyObject *result = NULL;
    TanhLayer layer;
    const size_t units = (size_t)b[BIAS].len / sizeof(float);
    const Kernels *kernels = bind_layer(&layer, instruction_set, &b[X], &b[WEIGHTS], &b[Y], units);
    if (kernels) {
        float *transposed = aligned_zeros(units * layer.inputs + 1);
        if (transposed) {
            transpose_matrix(layer.weights, units, layer.inputs, transposed);
            kernels->tanh_forward(layer, transposed, b[BIAS].buf, b[Y].buf);
        }
        result = transposed ? Py_NewRef(Py_None) : PyErr_NoMemory();
        free(transposed);
    }
    release(b, BUFFERS);
    return result;
}

static PyObject *tanh_layer_backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { X, WEIGHTS, Y, OF_Y, OF_SUMS, OF_PARAMETERS, OF_X, BUFFERS };
    const char *instruction_set;
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "sy*y*y*y*w*w*w*", &instruction_set, &b[X], &b[WEIGHTS], &b[Y], &b[OF_Y],
                          &b[OF_SUMS], &b[OF_PARAMETERS], &b[OF_X])) {
        return NULL;
    }
    PyObject *result = NULL;
    TanhLayer layer;
    const Py_ssize_t bias_bytes = b[OF_PARAMETERS].len - b[WEIGHTS].len;
    const size_t units = bias_bytes > 0 ? (size_t)bias_bytes / sizeof(float) : 0;
    const Kernels *kernels = bind_layer(&layer, instruction_set, &b[X], &b[WEIGHTS], &b[Y], units);
    if (kernels) {
        const bool wants_x = b[OF_X].len > 0;
        const bool fits = b[OF_Y].len == b[Y].len && b[OF_SUMS].len == b[Y].len &&
                          (!wants_x || (b[OF_X].len == b[X].len && layer.inputs % BLOCK == 0));
        if (require(fits, "a buffer has the wrong size")) {
            float *of_parameters = b[OF_PARAMETERS].buf;
            float *of_bias = of_parameters + layer.inputs * units;
            const TanhGradients gradients = {b[OF_SUMS].buf, of_parameters, of_bias, wants_x ? b[OF_X].buf : NULL};
            kernels->tanh_backward(layer, b[Y].buf, b[OF_Y].buf, gradients);
            result = Py_NewRef(Py_None);
        }
    }
    release(b, BUFFERS);
    return result;
}

static bool is_screen(const Py_buffer *screen, const Py_buffer *stale) {
    const Py_ssize_t height = screen->len / SCREEN_WIDTH;
    return 0 < height && height <= MAX_SCREEN_HEIGHT && screen->len == height * SCREEN_WIDTH &&
           stale->len == height * (Py_ssize_t)sizeof(Spans);
}

static PyObject *to_grey(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { SCREEN, PALETTE, PREVIOUS, GREY, STALE, BUFFERS };
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*w*", &b[SCREEN], &b[PALETTE], &b[PREVIOUS], &b[GREY], &b[STALE])) {
        return NULL;
    }
    const bool fits = is_screen(&b[SCREEN], &b[STALE]) && b[PREVIOUS].len == b[SCREEN].len &&
                      b[GREY].len == b[SCREEN].len && b[PALETTE].len == 256 * sizeof(int16_t);
    PyObject *result = NULL;
    if (require(fits, "a buffer has the wrong size")) {
        const int height = (int)(b[SCREEN].len / SCREEN_WIDTH);
        result = PyBool_FromLong(
            screen_to_grey(b[SCREEN].buf, height, b[PALETTE].buf, b[PREVIOUS].buf, b[GREY].buf, b[STALE].buf));
    }
    release(b, BUFFERS);
    return result;
}

static PyObject *shrink(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { FIRST, SECOND, STALE, FRAME, BUFFERS };
    Py_buffer b[BUFFERS];
    int side;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*i", &b[FIRST], &b[SECOND], &b[STALE], &b[FRAME], &side)) {
        return NULL;
    }
    const bool fits = 0 < side && side <= SCREEN_WIDTH && is_screen(&b[FIRST], &b[STALE]) &&
                      b[SECOND].len == b[FIRST].len && b[FRAME].len == side * side;
    if (require(fits, "a buffer has the wrong size")) {
        const int height = (int)(b[FIRST].len / SCREEN_WIDTH);
        shrink_screen(b[FIRST].buf, b[SECOND].buf, height, b[STALE].buf, b[FRAME].buf, side);
    }
    release(b, BUFFERS);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyObject *push_frame(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { STACKS, FRAMES, FIRST, OUT, BUFFERS };
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", &b[STACKS], &b[FRAMES], &b[FIRST], &b[OUT])) {
        return NULL;
    }
    const bool fits = b[FIRST].len > 0 && b[FRAMES].len % b[FIRST].len == 0 &&
                      b[STACKS].len == b[FRAMES].len * STACK && b[OUT].len == b[STACKS].len;
    if (require(fits, "a buffer has the wrong size")) {
        const size_t envs = (size_t)b[FIRST].len;
        push_frames(b[STACKS].buf, b[FRAMES].buf, b[FIRST].buf, envs, (size_t)b[FRAMES].len / envs, b[OUT].buf);
    }
    release(b, BUFFERS);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyObject *discount(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { SUMS, DECAY, BUFFERS };
    Py_buffer b[BUFFERS];
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "w*y*n", &b[SUMS], &b[DECAY], &width)) {
        return NULL;
    }
    const bool fits = width >= 0 && b[DECAY].len == b[SUMS].len;
    if (require(fits, "a buffer has the wrong size")) {
        sum_backward(b[SUMS].buf, b[DECAY].buf, (size_t)b[SUMS].len / sizeof(float), (size_t)width);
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
    {"transpose", transpose, METH_VARARGS, NULL},
    {"tanh_layer", tanh_layer, METH_VARARGS, NULL},
    {"tanh_layer_backward", tanh_layer_backward, METH_VARARGS, NULL},
    {"to_grey", to_grey, METH_VARARGS, NULL},
    {"shrink", shrink, METH_VARARGS, NULL},
    {"push_frame", push_frame, METH_VARARGS, NULL},
    {"discount", discount, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    return PyModule_Create(&definition);
}
