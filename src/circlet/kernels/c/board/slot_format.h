/* The image in a slot, which Circlet's docs/reference/checkpoint-formats.md specifies. */
#ifndef CIRCLET_SLOT_FORMAT_H
#define CIRCLET_SLOT_FORMAT_H

#define IMAGE_MAGIC 0x44544c43u  /* "CLTD" */
#define OVERLAP_MARK 0x4f544c43u /* "CLTO": erasing this slot would damage the other */
#define IMAGE_PADDING 256        /* a slot's size is a multiple of this, with most sizes of page */
#define IMAGE_ALIGNMENT 8        /* of where another firmware's slot can have begun */

/* The header's words. Version 1 ends before the flags. */
enum {
    HEADER_MAGIC,
    HEADER_VERSION,
    HEADER_SEQUENCE,
    HEADER_STEP,
    HEADER_FINGERPRINT,
    HEADER_VALUES = HEADER_FINGERPRINT + 2,
    HEADER_MOMENTS,
    HEADER_FLAGS,
    HEADER_BASE,
    HEADER_HEAD = HEADER_BASE + 2,
    HEADER_CLASSES,
    HEADER_RECORDS,
    HEADER_RECORD_BYTES,
    HEADER_SLOT_BYTES,
    HEADER_WORDS
};

enum { FLAG_TRIAL = 1, FLAG_WHOLE_HEAD = 2 };

/* A record has a tensor as [outer, rows, inner], a row at a time. Its first row is the weight's
 * channel RECORD_FIRST, and a row has RECORD_WIDTH values. */
enum {
    RECORD_KEY,
    RECORD_TYPE,
    RECORD_FIRST,
    RECORD_ROWS,
    RECORD_WIDTH,
    RECORD_INNER,
    RECORD_WORDS
};

/* Bits of the type. The rows of classes and of ranges begin with keys. */
enum { OF_CODES = 1, OF_CLASSES = 2, OF_RANGES = 4 };

/* The lowest bit of a range's key. Any other range is a constant of the firmware. */
#define RANGE_WIDENS 1u

/* Where a row's value is, in the order of API(read), if the tensor has that many rows. */
static inline size_t index_of(const uint32_t *record, uint32_t rows, uint32_t row, uint32_t i) {
    const uint32_t inner = record[RECORD_INNER];
    return ((size_t)(i / inner) * rows + row) * inner + i % inner;
}

/* Goes through the digests of the head's first values, in the order of an image's classes. */
static inline uint32_t with_class(uint32_t head, uint32_t digest) { return head * 31 + digest; }

#endif
