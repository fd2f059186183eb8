/* Attention for any processor. */
#include "attention.h"

#define KERNEL attend_plain
#define LANES 4
#define MAX_SUMS 12
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define LARGER(a, b) ({ Bits greater = (Bits)((a) > (b)); (Vector)((greater & (Bits)(a)) | (~greater & (Bits)(b))); })
#define WIDEN(x) (Vector){widened((x)[0]), widened((x)[1]), widened((x)[2]), widened((x)[3])}
#include "flash.h"
