/* An autoencoder's score for a sample. An export's NAME.c includes this at its end. */
#include "arguments.h"

static API(status) take_values(void *arena, const float *values) {
#if TAKES_CODES
    void *codes = at(arena, FIRST_INPUT);
    if (!values || !are_finite(values, MODEL(INPUT_COUNT))) return MODEL(BAD_INPUT);
    for (size_t i = 0; i < MODEL(INPUT_COUNT); i++) put_input(codes, i, values[i]);
    return inputs_for_predicting(arena, codes);
#else
    return inputs_for_predicting(arena, values);
#endif
}

API(status) API(anomaly_score)(void *arena, const float *values, float *score) {
    const int is_in_arena = (uintptr_t)values - (uintptr_t)arena < MODEL(ARENA_BYTES);
    const float *rebuilt;
    float sum = 0.0f;
    API(status) status;
    if (!is_ready(arena) || !score || is_in_arena) return MODEL(BAD_ARGUMENT);
    if ((status = take_values(arena, values)) != MODEL(OK)) return status;
    if ((status = run_prediction(arena, NULL)) != MODEL(OK)) return status;
    rebuilt = (const float *)at(arena, REBUILT);
    for (size_t i = 0; i < MODEL(INPUT_COUNT); i++) {
        const float difference = values[i] - rebuilt[i];
        sum += difference * difference;
    }
    if (!is_finite(sum)) return MODEL(BAD_LOSS);
    *score = sum / (float)MODEL(INPUT_COUNT);
    return MODEL(OK);
}
