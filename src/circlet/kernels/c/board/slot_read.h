/* From an image to the arena, also from that of another firmware for the same model.
 *
 * formats/checkpoints/device_carry.py follows the same rules on the host, where the user may also
 * name the classes of a new head. */

/* The later one is the better one to keep. */
typedef enum { BLANK, MARKED, TRIAL, FOREIGN, UNREADABLE, CONFIRMED } image_state;

/* What a reader notices. */
enum {
    IS_UNFIT = 1,       /* something that it has learned has no place in this firmware */
    IS_OF_OTHER = 2,    /* it learned from another head */
    HAS_MOVED = 4,      /* a class has another index here */
    WEIGHTS_DIFFER = 8, /* from the arena's */
    REST_DIFFERS = 16,  /* from what a save would write */
    HAS_SATURATED = 32  /* the arena's int8 codes are far from its values */
};

/* The squared error that a tensor may take as codes, as a share of its squared values. */
#define SATURATION_LIMIT 0.0025f

typedef struct {
    int slot;
    image_state state;
    unsigned findings;
    uint32_t start, end; /* of what was read */
    uint32_t sequence, moments;
    uint32_t slot_bytes; /* of the firmware that wrote it; 0 for another model's */
} image;

typedef struct {
    stream *s;
    int applies;  /* the values to the arena, or else only compares them */
    int is_exact; /* the same tensors train, in the same order */
    unsigned findings;
    float error, total;
} reader;

#define NOT_FOUND 0xffffffffu

/* The keys are `stride` words apart. Their lowest bits do not count. */
CIRCLET_OUTLINE uint32_t find_key(const uint32_t *keys, uint32_t count, size_t stride,
                                  uint32_t key) {
    for (uint32_t i = 0; key && i < count; i++) {
        if ((keys[i * stride] ^ key) <= 1) return i;
    }
    return NOT_FOUND;
}

CIRCLET_OUTLINE void take_value(reader *r, int part, int tensor, size_t index, real_bits value) {
    const real_bits own = own_value(r->s, part, tensor, index);
    const int is_range = !part && record_of(tensor)[RECORD_TYPE] & OF_RANGES;
    if (r->s->fault) return;
    if (own.bits != value.bits && (own.bits | value.bits) << 1) { /* zeros have two signs */
        r->findings |= part ? REST_DIFFERS : WEIGHTS_DIFFER;
        if (is_range && !(range_keys[index / 2] & RANGE_WIDENS)) r->findings |= IS_UNFIT;
    }
    if (!r->applies) return;
    if (API(write)(r->s->arena, part, tensor, index, 1, &value.real)) r->s->fault = DAMAGED;
    if (HOLDS_CODES) {
        const float error = own_value(r->s, part, tensor, index).real - value.real;
        r->error += error * error;
        r->total += value.real * value.real;
    }
}

CIRCLET_OUTLINE void end_tensor(reader *r) {
    if (HOLDS_CODES && r->error > SATURATION_LIMIT * r->total) r->findings |= HAS_SATURATED;
    r->error = r->total = 0.0f;
}

/* Floats in the order of API(read): a moment, or the weights of version 1. */
CIRCLET_OUTLINE void take_part(reader *r, int part) {
    for (int tensor = 0; tensor < MODEL(TENSORS); tensor++) {
        for (size_t i = 0; i < API(tensor_size)(tensor); i++) {
            real_bits value;
            value.bits = get_word(r->s);
            take_value(r, part, tensor, i, value);
        }
        end_tensor(r);
    }
}

static int are_alike(const stream *s, uint32_t one, uint32_t other) {
    return class_digest(s, one) == class_digest(s, other);
}

/* A class goes by its name. Without one on both sides, it keeps its index, if no class has moved.
 * With a name on one side only, there must be as many classes as before, too.
 *
 * A class that had no name takes one only if its first values show that it is that row of the
 * file. A new head's rows are all alike, so their names may have come in any order. */
static void match_classes(reader *r, const uint32_t *header) {
    const uint32_t count = header[HEADER_CLASSES];
    const int is_resized = count != KNOWN_CLASSES;
    uint32_t head = 0, last_named = NOT_FOUND;
    int goes_by_index = 0;
    if (r->is_exact && is_resized) { /* only one side knows where the head is */
        skip_to(r->s, r->s->at + 4 * count);
        return;
    }
    for (uint32_t i = 0; i < count && !r->s->fault; i++) {
        const uint32_t key = get_word(r->s);
        uint32_t own = find_key(class_keys, KNOWN_CLASSES, 1, key);
        if (own == NOT_FOUND) {
            goes_by_index = 1;
            own = i;
            if (i + 1 > KNOWN_CLASSES ||
                (key != class_keys[i] && (is_resized || (key && class_keys[i])))) {
                r->findings |= IS_UNFIT;
                continue;
            }
            if (!key && class_keys[i] && !NAMES_ARE_INDICES) {
                if (last_named != NOT_FOUND && are_alike(r->s, i, last_named))
                    r->findings |= IS_UNFIT;
                last_named = i;
            }
        }
        if (own != i) r->findings |= HAS_MOVED;
        if (own != i || key != class_keys[own]) r->findings |= REST_DIFFERS;
        head = with_class(head, class_digest(r->s, own));
    }
    if (goes_by_index && r->findings & HAS_MOVED) r->findings |= IS_UNFIT;
    if (last_named != NOT_FOUND && head != header[HEADER_HEAD]) r->findings |= IS_UNFIT;
    if (r->findings & IS_UNFIT || (r->is_exact && !(r->findings & HAS_MOVED))) return;
    /* First values matter where they are still in use, or are all that tells a class. */
    if (!(header[HEADER_FLAGS] & FLAG_WHOLE_HEAD) || (goes_by_index && is_resized)) {
        if (head != header[HEADER_HEAD]) r->findings |= IS_OF_OTHER;
    }
}

/* Which of the firmware's channels or ranges the record's next row is. */
static uint32_t take_key(reader *r, const uint32_t *record, uint32_t row) {
    const uint32_t type = record[RECORD_TYPE];
    const uint32_t key = type & (OF_CLASSES | OF_RANGES) ? get_word(r->s) : 0;
    if (type & OF_RANGES && !r->is_exact) return find_key(range_keys, KNOWN_RANGES, 1, key);
    if (type & OF_CLASSES && r->findings & HAS_MOVED) {
        return find_key(class_keys, KNOWN_CLASSES, 1, key);
    }
    return record[RECORD_FIRST] + row;
}

static void take_record(reader *r, uint32_t position) {
    stream *s = r->s;
    uint32_t record[RECORD_WORDS], tensor, size = 0, first = 0, rows, width;
    get_words(s, record, RECORD_WORDS);
    width = record[RECORD_WIDTH];
    if (!s->fault && (!width || !record[RECORD_INNER] || width % record[RECORD_INNER])) {
        s->fault = DAMAGED;
    }
    if (s->fault) return;
    tensor = r->is_exact ? position
                         : find_key(records, MODEL(TENSORS), RECORD_WORDS, record[RECORD_KEY]);
    if (tensor < MODEL(TENSORS)) {
        size = (uint32_t)API(tensor_size)((int)tensor);
        first = record_of((int)tensor)[RECORD_FIRST];
    }
    rows = size % width ? 0 : size / width;
    for (uint32_t row = 0; row < record[RECORD_ROWS] && !s->fault; row++) {
        const uint32_t own = take_key(r, record, row) - first;
        const int has_codes = record[RECORD_TYPE] & OF_CODES;
        real_bits scale, value;
        int zero_point;
        scale.bits = has_codes ? get_word(s) : 0;
        zero_point = has_codes ? (int8_t)get_byte(s) : 0;
        if (own >= rows) r->findings |= IS_UNFIT;
        for (uint32_t i = 0; i < width && !s->fault; i++) {
            if (has_codes) {
                value.real = (float)((int8_t)get_byte(s) - zero_point) * scale.real;
            } else {
                value.bits = get_word(s);
            }
            if (own < rows) take_value(r, 0, (int)tensor, index_of(record, rows, own, i), value);
        }
    }
    end_tensor(r);
}

/* All that follows the header. */
static void take_body(reader *r, const uint32_t *header) {
    stream *s = r->s;
    const int is_first_version = header[HEADER_VERSION] == 1;
    const uint32_t moments = header[HEADER_MOMENTS];
    const uint32_t moment_bytes = 4 * moments * header[HEADER_VALUES];
    int keeps_moments;
    if (is_first_version) {
        take_part(r, 0);
    } else {
        s->end = s->at + header[HEADER_RECORD_BYTES] + 4;
        match_classes(r, header);
        for (uint32_t i = 0; i < header[HEADER_RECORDS] && !s->fault; i++) take_record(r, i);
        check_crc(s);
    }
    s->end = s->at + moment_bytes + 4;
    keeps_moments = r->is_exact && !(r->findings & HAS_MOVED) && moments == MODEL(MOMENTS);
    if (r->applies && (keeps_moments || MODEL(MOMENTS) < 2)) {
        API(set_step)(s->arena, header[HEADER_STEP]);
    }
    for (int part = 1; keeps_moments && part <= MODEL(MOMENTS); part++) take_part(r, part);
    /* Moments that nobody needs may lie beyond a slot that has shrunk. */
    if (is_first_version || (moments && (keeps_moments || s->end <= MODEL(CHECKPOINT_BYTES)))) {
        skip_to(s, s->end - 4);
        check_crc(s);
    }
}

static int has_digest(const stream *s, const uint32_t *digest, size_t index) {
    return digest[0] == block_word(s, index) && digest[1] == block_word(s, index + 1);
}

/* Reads what begins at the image's slot and start. If it `applies`, into the arena. */
CIRCLET_OUTLINE void read_image(stream *s, image *found, int applies) {
    uint32_t header[HEADER_WORDS], ours[HEADER_WORDS];
    reader r;
    int is_related;
    r.s = s;
    r.applies = applies;
    r.findings = 0;
    r.error = r.total = 0.0f;
    found->sequence = found->slot_bytes = found->findings = 0;
    open_stream(s, found->slot, found->start);
    header[HEADER_MAGIC] = get_word(s);
    found->state = s->fault ? UNREADABLE : header[HEADER_MAGIC] == OVERLAP_MARK ? MARKED : BLANK;
    if (header[HEADER_MAGIC] != IMAGE_MAGIC) return;

    s->is_in_image = 1;
    for (int i = 1; i < HEADER_WORDS; i++) {
        header[i] = i < HEADER_FLAGS || header[HEADER_VERSION] != 1 ? get_word(s) : 0;
    }
    /* A model has a second fingerprint, right after the one that is written. */
    r.is_exact =
        header[HEADER_VALUES] == STATE_COUNT && (has_digest(s, header + HEADER_FINGERPRINT, 0) ||
                                                 has_digest(s, header + HEADER_FINGERPRINT, 2));
    is_related = r.is_exact && header[HEADER_VERSION] == 1;
    if (header[HEADER_VERSION] != 1) check_crc(s);
    if (header[HEADER_VERSION] == 2) {
        is_related = r.is_exact || has_digest(s, header + HEADER_BASE, DIGESTS_AT);
    }
    if (header[HEADER_MOMENTS] > 2 && !s->fault) s->fault = DAMAGED;
    if (is_related && !s->fault) {
        const uint32_t last = 4 * (HEADER_FLAGS + STATE_COUNT * (1 + header[HEADER_MOMENTS]));
        found->slot_bytes = header[HEADER_VERSION] == 2
                                ? header[HEADER_SLOT_BYTES]
                                : (last / IMAGE_PADDING + 1) * IMAGE_PADDING;
        take_body(&r, header);
    }

    fill_header(s, ours, 0, header[HEADER_MOMENTS] ? 0 : MODEL(WITHOUT_MOMENTS));
    for (int i = 0; i < HEADER_SLOT_BYTES; i++) {
        if (i == HEADER_SEQUENCE || i == HEADER_FLAGS) continue;
        if (header[i] != ours[i]) r.findings |= REST_DIFFERS;
    }
    found->findings = r.findings;
    found->end = s->at;
    found->sequence = header[HEADER_SEQUENCE];
    found->moments = header[HEADER_MOMENTS];
    if (s->fault) {
        found->state = s->fault == DAMAGED ? BLANK : UNREADABLE;
    } else if (!is_related || r.findings & IS_OF_OTHER) {
        found->state = FOREIGN;
    } else {
        found->state = header[HEADER_FLAGS] & FLAG_TRIAL ? TRIAL : CONFIRMED;
    }
}
