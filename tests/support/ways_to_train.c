/* Takes the place of an export's main.c. It trains in each way that the API offers, and fails
 * unless all give the same bits. The model has one input, and one label for each sample. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#ifdef BRIEFLY
#define SAMPLES 2
#else
#define SAMPLES 4
#endif
#define BATCH 2
#define NEVER (-1)
#define CANCELS 12

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__))
#define MUST(call) CHECK((call) == NET_OK)

#if NET_FUSED_UPDATE
#define net_learn net_train
#define net_learn_features net_train_features
#else
#define net_learn net_add_sample
#define net_learn_features net_add_features
#endif

#ifdef NET_INPUT_SCALE
typedef int8_t declared;
#else
typedef float declared;
#endif

typedef enum { COPIED, IN_ARENA, FROM_FEATURES } way;

typedef struct {
    float scores[SAMPLES + 1][NET_OUTPUT_COUNT], losses[SAMPLES];
    uint32_t state;
} trace;

typedef struct {
    long calls, cancel_from, cancellable;
} watchdog;

static float arena[NET_ARENA_BYTES / 4];
static declared input[NET_INPUT_COUNT];
static unsigned char store[1 + SAMPLES * NET_FEATURES_BYTES]; /* the records are at odd addresses */
static watchdog dog;
static long cancelled;

static void fail(int line) {
    printf("failed in line %d\n", line);
    exit(1);
}

#ifdef EMULATED_BOARD
uint64_t board_instructions(void);
#else
static uint64_t board_instructions(void) { return 0; }
#endif

static uint64_t gap_start, longest_gap;

static void end_gap(void) {
    const uint64_t gap = board_instructions() - gap_start;
    if (gap > longest_gap) longest_gap = gap;
    gap_start = board_instructions();
}

static int feed(void *context, int can_cancel) {
    watchdog *w = (watchdog *)context;
    end_gap();
    w->cancellable += can_cancel;
    return w->calls++ >= w->cancel_from && w->cancel_from != NEVER;
}

static uint32_t state(void) {
    uint32_t sum = net_step(arena), word;
    for (int part = 0; part <= NET_MOMENTS; part++) {
        for (int tensor = 0; tensor < NET_TENSORS; tensor++) {
            for (size_t i = 0; i < net_tensor_size(tensor); i++) {
                float value;
                MUST(net_read(arena, part, tensor, i, 1, &value));
                memcpy(&word, &value, sizeof word);
                sum = (sum ^ sum >> 15 ^ word) * 0x01000193u;
            }
        }
    }
    return sum;
}

static const declared *sample(int index, way how) {
    uint32_t noise = (uint32_t)index;
    for (int i = 0; i < NET_INPUT_COUNT; i++) {
        noise = noise * 1664525u + 1013904223u;
        const int step = (int)(noise >> 25) - 64;
#if defined NET_INPUT_SCALE
        input[i] = (int8_t)step;
#elif defined NET_INPUT_BUFFER_SCALE
        input[i] = (float)(step - NET_INPUT_BUFFER_ZERO_POINT) * NET_INPUT_BUFFER_SCALE;
#else
        input[i] = (float)step / 64;
#endif
#ifdef NET_INPUT_BUFFER_SCALE
        if (how == IN_ARENA) net_input_buffer(arena)[i] = (int8_t)step;
#else
        if (how == IN_ARENA) net_input_buffer(arena)[i] = input[i];
#endif
    }
    gap_start = board_instructions();
    return how == IN_ARENA ? (const declared *)(void *)net_input_buffer(arena) : input;
}

static unsigned char *record(int index) { return store + 1 + index * NET_FEATURES_BYTES; }

static net_status predict(int i, way how, float *scores) {
    if (how == FROM_FEATURES) return net_predict_features(arena, record(i), scores);
    return net_predict(arena, sample(i, how), scores);
}

static net_status score(int i, way how, float *loss) {
    if (how == FROM_FEATURES) return net_loss_features(arena, record(i), i % 2, loss);
    return net_loss(arena, sample(i, how), i % 2, loss);
}

static net_status learn(int i, way how, float *loss) {
    if (how == FROM_FEATURES) return net_learn_features(arena, record(i), i % 2, loss);
    return net_learn(arena, sample(i, how), i % 2, loss);
}

/* The hook asks to cancel until that has worked once. The call is then simply made again. */
static int is_cancelled(net_status status) {
    end_gap();
    if (status == NET_CANCELLED) {
        CHECK(dog.cancel_from != NEVER);
        dog.cancel_from = NEVER;
        cancelled++;
        return 1;
    }
    MUST(status);
    return 0;
}

static void start(net_hook hook, long cancel_from) {
    memset(arena, 0xff, sizeof arena);
    MUST(net_init(arena, net_weights));
    MUST(net_set_hook(arena, hook, &dog));
    dog.calls = dog.cancellable = 0;
    dog.cancel_from = cancel_from;
    gap_start = board_instructions();
    longest_gap = 0;
}

/* If it `looks`, it also predicts and scores between the samples of a batch. */
static void train(way how, int looks, trace *t) {
    memset(t, 0, sizeof *t);
    for (int i = 0; i < SAMPLES; i++) {
        float before = 0, again[NET_OUTPUT_COUNT];
        if (looks) {
            while (is_cancelled(predict(i, how, t->scores[i]))) {
            }
            while (is_cancelled(net_features(arena, sample(i, how), record(i)))) {
            }
            while (is_cancelled(predict(i, how, again))) {
            }
            CHECK(!memcmp(again, t->scores[i], sizeof again));
            while (is_cancelled(score(i, how, &before))) {
            }
            while (is_cancelled(predict(i, how, again))) {
            }
            CHECK(!memcmp(again, t->scores[i], sizeof again));
        }
        while (is_cancelled(learn(i, how, &t->losses[i]))) {
        }
        CHECK(!looks || before == t->losses[i]);
#if !NET_FUSED_UPDATE
        if (i % BATCH < BATCH - 1) continue;
        while (looks && is_cancelled(predict(i, how, again))) {
        }
        while (is_cancelled(net_update(arena))) {
        }
#endif
    }
    while (is_cancelled(predict(0, how, t->scores[SAMPLES]))) {
    }
    t->state = state();
}

static void predictions_follow_the_weights(const trace *trained) {
    float scores[NET_OUTPUT_COUNT], value = 0.25f;
    CHECK(memcmp(trained->scores[0], trained->scores[SAMPLES], sizeof scores));
    MUST(net_reset_weights(arena));
    MUST(predict(0, COPIED, scores));
    CHECK(!memcmp(scores, trained->scores[0], sizeof scores));
    for (int tensor = 0; tensor < NET_TENSORS; tensor++) {
        for (size_t i = 0; i < net_tensor_size(tensor); i += 3) {
            if (!strstr(net_tensor_name(tensor), "ranges")) {
                MUST(net_write(arena, NET_WEIGHT, tensor, i, 1, &value));
            }
        }
    }
    MUST(predict(0, COPIED, scores));
    CHECK(memcmp(scores, trained->scores[0], sizeof scores));
}

int main(void) {
    static trace plain, expected, other;
    start(NULL, NEVER);
    train(COPIED, 0, &plain);
    start(NULL, NEVER);
    train(COPIED, 1, &expected);
    CHECK(plain.state == expected.state);
    CHECK(!memcmp(plain.scores[SAMPLES], expected.scores[SAMPLES], sizeof plain.scores[0]));
    predictions_follow_the_weights(&expected);

    for (int how = COPIED; how <= FROM_FEATURES; how++) {
        start(feed, NEVER);
        train((way)how, 1, &other);
        CHECK(!memcmp(&other, &expected, sizeof other));
        printf("hook calls in way %d: %ld\n", how, dog.calls);
        printf("longest gap in way %d: %lu\n", how, (unsigned long)longest_gap);
        CHECK(dog.cancellable > 0 && dog.cancellable < dog.calls);
    }
#ifndef BRIEFLY
    /* At many points of plain training, and at some with all the other calls between. */
    for (int looks = 0; looks < 2; looks++) {
        start(feed, NEVER);
        train(IN_ARENA, looks, &other);
        const long calls = dog.calls;
        for (long first = 0; first < calls; first += calls / (looks ? 1 : 6) / CANCELS + 1) {
            start(feed, first);
            train(looks ? (way)(first % 3) : IN_ARENA, looks, &other);
            CHECK(!memcmp(&other, looks ? &expected : &plain, sizeof other));
        }
    }
    CHECK(cancelled > CANCELS);
#endif
    printf("all agree\n");
    return 0;
}
