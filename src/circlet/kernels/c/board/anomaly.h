/* An autoencoder's score for a sample. An export's NAME.c includes this at its end. */
#include "arguments.h"

API(status) API(anomaly_score)(void *arena, const SCORED_INPUT *input, float *score) {
    const int is_in_arena = (uintptr_t)input - (uintptr_t)arena < MODEL(ARENA_BYTES);
    const float *rebuilt;
    float sum = 0.0f;
    API(status) status;
    if (!score || is_in_arena) return MODEL(BAD_ARGUMENT);
    if ((status = inputs_for_predicting(arena, input)) != MODEL(OK)) return status;
    if ((status = run_prediction(arena, NULL)) != MODEL(OK)) return status;
    rebuilt = (const float *)at(arena, REBUILT);
    for (size_t i = 0; i < MODEL(INPUT_COUNT); i++) {
#if TAKES_CODES
        const float value = (float)(input[i] - MODEL(INPUT_ZERO_POINT)) * MODEL(INPUT_SCALE);
#else
        const float value = input[i];
#endif
        sum += (value - rebuilt[i]) * (value - rebuilt[i]);
    }
    if (!is_finite(sum)) return MODEL(BAD_LOSS);
    *score = sum / (float)MODEL(INPUT_COUNT);
    return MODEL(OK);
}
