/* Going through a slot byte by byte, over callbacks that take whole pages. */
#include "../outline.h"
#include "slot_access.h"
#include "slot_format.h"

#define READ_TRIES 3

typedef enum { NO_FAULT, CALLBACK_FAILED, DAMAGED } stream_fault;

/* After a fault it does nothing, and reads as zeros. */
typedef struct {
    void *arena;
    const API(flash) * flash;
    int slot;
    stream_fault fault;
    uint32_t at, end, crc;
    uint32_t held; /* the end of the page that was read last */
    int is_in_image;
    uint32_t seam; /* where slot 0 would read no further, so that slot 1 took over */
    uint32_t page[(MODEL(PAGE_BYTES) + 3) / 4];
} stream;

CIRCLET_OUTLINE void open_stream(stream *s, int slot, uint32_t start) {
    if (slot != s->slot || s->fault || s->seam || !start) s->held = 0;
    s->slot = slot;
    s->fault = NO_FAULT;
    s->at = start;
    s->end = s->crc = 0xffffffffu;
    s->seam = 0;
    s->is_in_image = 0;
}

static void add_to_crc(stream *s, uint8_t byte) {
    uint32_t crc = s->crc ^ byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
    s->crc = crc;
}

CIRCLET_OUTLINE int has_read(stream *s, uint32_t offset) {
    const int slot = s->seam ? 1 : s->slot;
    for (int tries = 0; tries < READ_TRIES; tries++) {
        if (!s->flash->read(s->flash->context, slot, offset - s->seam, s->page)) return 1;
    }
    return 0;
}

/* An image from before the slots moved can go on from slot 0 into slot 1. */
static int has_read_across(stream *s, uint32_t offset) {
    if (has_read(s, offset)) return 1;
    if (!s->is_in_image || s->slot || s->seam || offset < MODEL(CHECKPOINT_BYTES)) return 0;
    s->seam = offset;
    return has_read(s, offset);
}

CIRCLET_OUTLINE uint8_t get_byte(stream *s) {
    const uint32_t within = s->at % MODEL(PAGE_BYTES), offset = s->at - within;
    uint8_t byte;
    if (!s->fault && s->at >= s->end) s->fault = DAMAGED;
    if (!s->fault && s->held != offset + MODEL(PAGE_BYTES)) {
        s->held = offset + MODEL(PAGE_BYTES);
        if (!has_read_across(s, offset)) s->fault = CALLBACK_FAILED;
    }
    if (s->fault) return 0;
    byte = ((const uint8_t *)s->page)[within];
    s->at++;
    add_to_crc(s, byte);
    return byte;
}

CIRCLET_OUTLINE uint32_t get_word(stream *s) {
    uint32_t word = 0;
    for (int shift = 0; shift < 32; shift += 8) word |= (uint32_t)get_byte(s) << shift;
    return word;
}

CIRCLET_OUTLINE void get_words(stream *s, uint32_t *words, int count) {
    for (int i = 0; i < count; i++) words[i] = get_word(s);
}

CIRCLET_OUTLINE void skip_to(stream *s, uint32_t offset) {
    while (s->at < offset && !s->fault) get_byte(s);
}

/* A CRC covers all before it but the other CRCs, which would cancel what they cover. */
CIRCLET_OUTLINE void check_crc(stream *s) {
    const uint32_t crc = s->crc;
    if (get_word(s) != ~crc && !s->fault) s->fault = DAMAGED;
    s->crc = crc;
}

/* Of a stretch of a slot; 0 if it cannot be read. */
CIRCLET_OUTLINE uint32_t digest_of(stream *s, int slot, uint32_t start, uint32_t end) {
    open_stream(s, slot, start);
    skip_to(s, end);
    return s->fault ? 0 : s->crc | 1;
}

CIRCLET_OUTLINE void put_byte(stream *s, uint8_t byte) {
    ((uint8_t *)s->page)[s->at++ % MODEL(PAGE_BYTES)] = byte;
    add_to_crc(s, byte);
    if (s->at % MODEL(PAGE_BYTES) || s->fault) return;
    if (s->flash->write(s->flash->context, s->slot, s->at - MODEL(PAGE_BYTES), s->page)) {
        s->fault = CALLBACK_FAILED;
    }
}

CIRCLET_OUTLINE void put_word(stream *s, uint32_t word) {
    for (int shift = 0; shift < 32; shift += 8) put_byte(s, (uint8_t)(word >> shift));
}

CIRCLET_OUTLINE void put_words(stream *s, const uint32_t *words, int count) {
    for (int i = 0; i < count; i++) put_word(s, words[i]);
}

CIRCLET_OUTLINE void put_crc(stream *s) {
    const uint32_t crc = s->crc;
    put_word(s, ~crc);
    s->crc = crc;
}

CIRCLET_OUTLINE void finish_page(stream *s) {
    while (s->at % MODEL(PAGE_BYTES)) put_byte(s, 0xff);
}

/* Returns whether it failed. */
CIRCLET_OUTLINE int erase_slot(stream *s, int slot) {
    s->held = 0;
    return s->flash->erase(s->flash->context, slot);
}
