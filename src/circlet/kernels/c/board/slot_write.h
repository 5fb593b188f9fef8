/* From the arena to an image. */

typedef union {
    float real;
    uint32_t bits;
} real_bits;

static const uint32_t *record_of(int tensor) { return records + RECORD_WORDS * tensor; }

CIRCLET_OUTLINE real_bits own_value(const stream *s, int part, int tensor, size_t index) {
    real_bits value = {0.0f};
    API(read)(s->arena, part, tensor, index, 1, &value.real);
    return value;
}

/* Of the block of weights, from its fingerprints on. */
CIRCLET_OUTLINE uint32_t block_word(const stream *s, size_t index) {
    uint32_t word;
    memcpy(&word, API(fingerprint)(s->arena) + 4 * index, sizeof word);
    return word;
}

/* The block has the base model's digest there, then one of each class's first values. */
static uint32_t class_digest(const stream *s, uint32_t index) {
    return block_word(s, DIGESTS_AT + 2 + (size_t)index);
}

CIRCLET_OUTLINE void fill_header(const stream *s, uint32_t *header, uint32_t sequence,
                                 unsigned options) {
    const int has_moments = !(options & MODEL(WITHOUT_MOMENTS));
    header[HEADER_MAGIC] = IMAGE_MAGIC;
    header[HEADER_VERSION] = 2;
    header[HEADER_SEQUENCE] = sequence;
    /* Adam's steps count from when its moments were zero. */
    header[HEADER_STEP] = has_moments || MODEL(MOMENTS) < 2 ? API(step)(s->arena) : 0;
    header[HEADER_VALUES] = STATE_COUNT;
    header[HEADER_MOMENTS] = has_moments ? MODEL(MOMENTS) : 0;
    header[HEADER_FLAGS] = HEAD_FLAG | (options & MODEL(ON_TRIAL) ? FLAG_TRIAL : 0);
    header[HEADER_HEAD] = 0;
    header[HEADER_CLASSES] = KNOWN_CLASSES;
    header[HEADER_RECORDS] = MODEL(TENSORS);
    header[HEADER_RECORD_BYTES] = RECORD_BYTES;
    header[HEADER_SLOT_BYTES] = MODEL(CHECKPOINT_BYTES);
    for (size_t i = 0; i < 2; i++) {
        header[HEADER_FINGERPRINT + i] = block_word(s, i);
        header[HEADER_BASE + i] = block_word(s, DIGESTS_AT + i);
    }
    for (uint32_t i = 0; i != KNOWN_CLASSES; i++) {
        header[HEADER_HEAD] = with_class(header[HEADER_HEAD], class_digest(s, i));
    }
}

/* A row of codes begins with its scale and zero point, so that any firmware can read it. */
static void put_codes(stream *s, int tensor, uint32_t row) {
    const uint32_t *record = record_of(tensor);
    real_bits scale;
    float grid[2];
    API(internal_grid)(s->arena, tensor, index_of(record, record[RECORD_ROWS], row, 0), grid);
    scale.real = grid[0];
    put_word(s, scale.bits);
    put_byte(s, (uint8_t)(int32_t)grid[1]);
    for (uint32_t i = 0; i < record[RECORD_WIDTH]; i++) {
        const size_t index = index_of(record, record[RECORD_ROWS], row, i);
        const float steps = grid[0] != 0.0f ? own_value(s, 0, tensor, index).real / grid[0] : 0.0f;
        put_byte(s, (uint8_t)(int32_t)(steps + grid[1] + 256.5f));
    }
}

static void put_record(stream *s, int tensor) {
    const uint32_t *record = record_of(tensor);
    put_words(s, record, RECORD_WORDS);
    for (uint32_t row = 0; row < record[RECORD_ROWS]; row++) {
        if (record[RECORD_TYPE] & OF_CLASSES) put_word(s, class_keys[record[RECORD_FIRST] + row]);
        if (record[RECORD_TYPE] & OF_RANGES) put_word(s, range_keys[row]);
        if (WRITES_CODES && record[RECORD_TYPE] & OF_CODES) {
            put_codes(s, tensor, row);
            continue;
        }
        for (uint32_t i = 0; i < record[RECORD_WIDTH]; i++) {
            put_word(s,
                     own_value(s, 0, tensor, index_of(record, record[RECORD_ROWS], row, i)).bits);
        }
    }
}

/* Into an erased slot. Each part ends with a CRC, so only a whole image counts. */
static void put_image(stream *s, int slot, const uint32_t *header) {
    open_stream(s, slot, 0);
    put_words(s, header, HEADER_WORDS);
    put_crc(s);
    put_words(s, class_keys, KNOWN_CLASSES);
    for (int tensor = 0; tensor < MODEL(TENSORS); tensor++) put_record(s, tensor);
    put_crc(s);
    for (int part = 1; MODEL(MOMENTS) && part <= (int)header[HEADER_MOMENTS]; part++) {
        for (int tensor = 0; tensor < MODEL(TENSORS); tensor++) {
            for (size_t i = 0; i < API(tensor_size)(tensor); i++) {
                put_word(s, own_value(s, part, tensor, i).bits);
            }
        }
    }
    if (header[HEADER_MOMENTS]) put_crc(s);
    finish_page(s);
}
