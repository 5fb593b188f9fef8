/* Running only the frozen part of a table, or only the rest. */
#ifndef CIRCLET_FEATURES_H
#define CIRCLET_FEATURES_H

#include "arguments.h"
#include "run.h"

#define COPIES (GROUP_SIZE / MODEL(SAMPLES_PER_CALL))

static int is_usable(const void *arena, const stretch *part) {
    return !part->is_float || are_finite((const float *)at(arena, part->place), part->bytes / 4);
}

/* For the sample in the arena. The bytes between the record's parts become 0. */
static API(status) fill_record(void *arena, void *record) {
    const job j = {arena, FEATURES_CALLS, FEATURES_FAULT, 1};
    for (const stretch *part = features_route; part->first >= 0; part++) {
        const API(status) status = run(&j, part->first, part->end);
        unsigned char *bytes = (unsigned char *)record + part->offset;
        if (status != MODEL(OK)) return status;
        if (part->place == NONE) continue;
        if (!is_usable(arena, part)) return MODEL(BAD_INPUT);
        memcpy(bytes, at(arena, part->place), part->bytes);
        for (uint32_t i = part->bytes; i % 4; i++) bytes[i] = 0;
    }
    return MODEL(OK);
}

static API(status) run_route(const job *j, const stretch *part, const void *record) {
    if (!record) return MODEL(BAD_INPUT);
    for (; part->first >= 0; part++) {
        const API(status) status = run(j, part->first, part->end);
        const char *bytes = (const char *)record + part->offset;
        if (status != MODEL(OK)) return status;
        if (part->place == NONE) continue;
        take_bytes(at(j->arena, part->place), bytes, part->bytes, COPIES);
        if (!is_usable(j->arena, part)) return MODEL(BAD_INPUT);
    }
    return MODEL(OK);
}

static API(status) predict_from(const job *j, const void *record) {
    return run_route(j, predict_route, record);
}

static API(status) learn_from(const job *j, const void *record) {
    return run_route(j, j->table == forward_calls ? forward_route : backward_route, record);
}

uint32_t API(features_tag)(const void *arena) {
    uint32_t tag = 0;
    if (is_ready(arena)) memcpy(&tag, at(arena, FEATURES_TAG), sizeof tag);
    return tag;
}

#endif
