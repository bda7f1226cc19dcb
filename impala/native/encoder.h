/* Convolutions and a dense layer that compute only what has changed since the previous image.
 *
 * Most of an Atari screen stays the same from one step to the next. Each layer keeps its pre-activations, and adds to
 * them every changed input times that input's weights. Only the outputs that this reaches can change the next layer.
 *
 * A convolution's input is cut into cells, each a square of stride × stride places. A kernel covers reach × reach
 * cells, so every input of a cell reaches the same reach × reach outputs. The weights are a matrix with a row for each
 * input of a cell, and a column for each channel of those outputs. The grid of pre-activations has a margin of
 * reach - 1 on each side, so that cells at the edge need no special case. Nothing reads the margin, and its gradient is
 * zero.
 *
 * The dense layer has a cell for each place of the last convolution, and each of those has weights of its own. They
 * are too many for a CPU's cache, so the dense layer goes cell by cell through all the images, not image by image.
 */
#ifndef IMPALA_ENCODER_H
#define IMPALA_ENCODER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_CONVOLUTIONS 3
#define STACK 4        /* The channels of an image. */
#define FIRST_STRIDE 4 /* So one line of one of the first layer's cells is a piece. */
#define PIECE 16       /* The rows of a cell come in runs of this many neighbouring inputs. */
#define GROUP 64       /* The rows whose changes one word can mark. */
#define BLOCK 64       /* Every layer's columns are a multiple of this. */
#define MAX_PIECES 16
#define MAX_COLUMNS 1024 /* Of a convolution. */
#define MAX_GRID 63      /* So that a word has a bit for each place of a line. */
#define MAX_DENSE_CELLS 1024

/* Where a piece of a cell is in the layer below, from the cell's corner. */
typedef struct {
    int down;
    int across;
    int unit;
} Piece;

typedef struct {
    int stride;
    int reach;
    int channels;
    int side;    /* Of its output. */
    int cells;   /* Along one side of its input. */
    int grid;    /* The side of its output with the margin. */
    int rows;    /* Of a cell's weights. */
    int columns; /* Of a cell's weights. */
    size_t bias_at; /* In the parameters. Its weights follow its bias. */
    size_t weights_at;
    size_t grid_at; /* In any array that has a number for each pre-activation. */
    Piece pieces[MAX_PIECES];
} Layer;

typedef struct {
    int image_side;
    int depth; /* The number of convolutions, and so the index of the dense layer. */
    Layer layers[MAX_CONVOLUTIONS + 1];
    size_t parameter_count;
    size_t unit_count;  /* The pre-activations of all convolutions, margins included. */
    size_t group_count; /* The most groups that one image can change. */
    size_t image_bytes;
    size_t output_count;
    const float *parameters;
    /* An input is (byte - mean) × scale, clamped to ±limit. The first two have a value for each byte of an image. */
    const float *mean;
    const float *scale;
    float limit;
} Network;

/* The changes that one image made to up to GROUP rows of one cell. */
typedef struct {
    uint64_t changed;     /* A bit for each row. */
    uint64_t active;      /* Those whose ReLU now passes gradients. */
    uint32_t first_delta; /* On the tape, which has a delta for each changed row. */
    uint32_t image;
    uint32_t earlier; /* In the dense layer, one more than the index of this cell's previous group, or else 0. */
    uint8_t layer;
    uint8_t y;
    uint8_t x;
    uint8_t first_piece;
} Group;

/* The changes that a forward pass has made, in order. */
typedef struct {
    float *deltas;
    size_t delta_count;
    size_t delta_capacity;
    Group *groups;
    size_t group_count;
    size_t group_capacity;
    uint32_t latest[MAX_DENSE_CELLS]; /* For each cell of the dense layer, what its next group's `earlier` will be. */
} Tape;

/* What the convolutions remember of the previous image. Each array has `unit_count` numbers. */
typedef struct {
    float *sums;    /* The pre-activations. */
    float *outputs; /* The activations that the next layer has seen. */
} Memory;

/* What a backward pass adds up on its way from the last image to the first. */
typedef struct {
    float *of_outputs; /* For each image, the sum of the outputs' gradients over that image and all later ones. */
    float *of_sums;    /* Likewise for each pre-activation of a convolution, but only for the present image. */
    float *of_changes; /* For each activation, the gradient of its next change. */
    float *of_deltas;  /* For each delta on the tape. Only the dense layer's are kept here. */
    float *of_parameters;
} Gradients;

/* A linear layer with a tanh, and its input. Its units are a multiple of BLOCK. */
typedef struct {
    const float *x;       /* [rows, inputs] */
    const float *weights; /* [units, inputs] */
    size_t rows;
    size_t inputs;
    size_t units;
} TanhLayer;

typedef struct {
    float *of_sums;
    float *of_transposed_weights;
    float *of_bias;
    float *of_x; /* It must be NULL unless the inputs are a multiple of BLOCK. */
} TanhGradients;

/* The functions that are compiled once for each instruction set. */
typedef struct {
    const char *name;
    /* Move the convolutions from `previous` to `image`, and append the changes to a tape that has room for them.
     * With no `previous`, start from nothing. */
    void (*advance)(const Network *, Memory, const uint8_t *previous, const uint8_t *image, uint32_t index, Tape *);
    /* Add to each image's row of `outputs` what its changes do to the dense layer's pre-activations. */
    void (*apply_dense)(const Network *, const Tape *, float *outputs);
    /* Go back over the whole tape, and add its share to the gradients of the weights. */
    void (*retreat)(const Network *, const Tape *, Gradients);
    void (*tanh_forward)(TanhLayer, const float *transposed_weights, const float *bias, float *y);
    void (*tanh_backward)(TanhLayer, const float *y, const float *of_y, TanhGradients);
} Kernels;

/* Return false if the kernels cannot compute these layers. Each convolution has a kernel, a stride and channels. */
bool plan_network(Network *network, int image_side, int depth, const int shapes[][3], int outputs);

/* Make room for one more image. Return false if there is no memory for that. */
bool reserve_image(Tape *tape, const Network *network);
void free_tape(Tape *tape);

/* Add the convolutions' bias gradients, after `retreat`. */
void add_bias_gradients(const Network *network, Gradients gradients);

/* It is fast if both sides of the matrix are multiples of PIECE. */
void transpose_matrix(const float *source, size_t rows, size_t columns, float *target);

/* Fill `found` with the kernels that this CPU can run, fastest first, and return their number. */
#define MAX_KERNELS 3
int supported_kernels(const Kernels *found[MAX_KERNELS]);

#endif
