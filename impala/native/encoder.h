/* Convolutions that compute only what has changed since the previous image.
 *
 * Most of an Atari screen stays the same from one step to the next. Each layer keeps its pre-activations, and adds to
 * them every changed input times that input's weights. Only the outputs that this reaches can change the next layer.
 *
 * A layer's input is cut into cells, each a square of stride × stride places. A kernel covers reach × reach cells, so
 * every input of a cell reaches the same reach × reach outputs. The weights are a matrix with a row for each input of
 * a cell, and a column for each channel of those outputs. A dense layer is a single cell with a reach of 1.
 *
 * A layer's grid of pre-activations has a margin of reach - 1 on each side, so that cells at the edge need no special
 * case. Nothing reads the margin, and its gradient is zero.
 */
#ifndef IMPALA_ENCODER_H
#define IMPALA_ENCODER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_LAYERS 4
#define STACK 4        /* The channels of an image. */
#define FIRST_STRIDE 4 /* So a row of one of the first layer's cells is 16 bytes. */
#define BLOCK 64       /* Columns that are summed in registers at a time. Every layer has a multiple of this many. */
#define WIDEST_VECTOR 16
#define MAX_COLUMNS 8192
#define MAX_ROWS 65535

typedef struct {
    int stride;
    int reach;
    int channels;
    int input_channels;
    int side;    /* Of its output. */
    int cells;   /* Along one side of its input. */
    int grid;    /* The side of its output with the margin. */
    int rows;    /* Of its weights. */
    int columns; /* Of its weights. */
    size_t weights_at; /* In the parameters. Its bias follows its weights. */
    size_t bias_at;
    size_t grid_at;  /* In any array that has a number for each pre-activation. */
    size_t marks_at; /* In any array that has a byte for each place. */
} Layer;

typedef struct {
    int image_side;
    int depth;
    Layer layers[MAX_LAYERS];
    size_t parameter_count;
    size_t unit_count;  /* The pre-activations of all layers, margins included. */
    size_t place_count; /* Likewise their places. */
    size_t image_bytes;
    size_t feature_count; /* The last layer's outputs. */
    const float *parameters;
    /* An input is (byte - mean) × scale, clamped to ±limit. The first two have a value for each byte of an image. */
    const float *mean;
    const float *scale;
    float limit;
} Network;

/* One input of a cell that has changed. */
typedef struct {
    float delta;
    uint16_t row;
    uint16_t is_active; /* Whether its ReLU now passes gradients. */
} Change;

/* A cell's changes within one image. A count of 0 marks the start of an image instead. */
typedef struct {
    uint8_t layer;
    uint8_t y;
    uint8_t x;
    uint16_t count;
} Cell;

/* The changes that a forward pass has made, in order. */
typedef struct {
    Change *changes;
    size_t change_count;
    size_t change_capacity;
    Cell *cells;
    size_t cell_count;
    size_t cell_capacity;
} Tape;

/* What the network remembers of the previous image. Each array has `unit_count` numbers. */
typedef struct {
    float *sums;    /* The pre-activations. */
    float *outputs; /* The activations that the next layer has seen. */
} Memory;

/* What a backward pass adds up on its way from the last image to the first. Each array has `unit_count` numbers. */
typedef struct {
    float *of_sums;    /* For each pre-activation, the sum of its gradients over this image and all later ones. */
    float *of_changes; /* For each activation, the gradient of its next change. */
    float *of_parameters;
} Gradients;

/* The functions that are compiled once for each instruction set. */
typedef struct {
    const char *name;
    /* Move from `previous` to `image`, and append the changes to a tape that has room for them.
     * With no `previous`, start from nothing. `marks` is scratch space of `place_count` bytes. */
    void (*advance)(const Network *, Memory, uint8_t *marks, const uint8_t *previous, const uint8_t *image, Tape *);
    /* Take the last image's changes off the tape, and add their share to the gradients. */
    void (*retreat)(const Network *, Gradients, const float *features, const float *of_features, Tape *);
} Kernels;

/* Return false if the layers are not ones that the kernels can compute. Each has a kernel, a stride and channels. */
bool plan_network(Network *network, int image_side, int depth, const int shapes[][3]);

/* Make room for one more image. Return false if there is no memory for that. */
bool reserve_image(Tape *tape, const Network *network);
void free_tape(Tape *tape);

/* Copy the last layer's outputs without their margin, with or without the ReLU. */
void read_features(const Network *network, Memory memory, bool rectify, float *features);

/* Call this once the whole tape has been retreated over. */
void add_bias_gradients(const Network *network, Gradients gradients);

/* Fill `found` with the kernels that this CPU can run, fastest first, and return their number. */
#define MAX_KERNELS 3
int supported_kernels(const Kernels *found[MAX_KERNELS]);

#endif
