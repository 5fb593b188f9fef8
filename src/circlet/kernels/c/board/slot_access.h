/* What checkpoints need of the arena besides the public functions. It is not for other callers. */
#ifndef CIRCLET_SLOT_ACCESS_H
#define CIRCLET_SLOT_ACCESS_H

/* A byte for what the last load or save found out about the slots. It is 0 after init. */
MODEL(API) unsigned char *API(internal_note)(const void *arena);

/* The scale and zero point of a value that the arena holds as an int8 code. */
MODEL(API) void API(internal_grid)(const void *arena, int tensor, size_t index, float *grid);

#endif
