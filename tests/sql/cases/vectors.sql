-- Floats give floats, and anything else gives doubles: the type follows the answer.
SELECT VEC_NORMALIZE(CAST(ARRAY[3, -4] AS ARRAY<FLOAT>)); -- => [0.6, -0.8] float
SELECT VEC_NORMALIZE(ARRAY[3.0, 4.0]); -- => [0.6, 0.8] double
SELECT VEC_NORMALIZE(ARRAY[3E300, 4E300]); -- => [0.6, 0.8] double
SELECT VEC_NORMALIZE(ARRAY[0E0, 0E0]); -- => [0, 0] double
SELECT VEC_NORMALIZE(CAST(NULL AS ARRAY<FLOAT>)); -- => null float

SELECT VEC_ADD(CAST(ARRAY[1, 2] AS ARRAY<FLOAT>), CAST(ARRAY[0.5, -2] AS ARRAY<FLOAT>)); -- => [1.5, 0] float
SELECT VEC_ADD(CAST(ARRAY[1, 2] AS ARRAY<FLOAT>), ARRAY[0.1, 0.2]); -- => [1.1, 2.2] double
SELECT VEC_ADD(VEC_ADD(ARRAY[1E0], ARRAY[2E0]), VEC_ADD(ARRAY[4E0], ARRAY[8E0])); -- => [15] double
SELECT VEC_ADD(ARRAY[1E0], CAST(NULL AS ARRAY<DOUBLE>)); -- => null double

SELECT VEC_SCALE(CAST(ARRAY[1, -2, 3] AS ARRAY<FLOAT>), 0.5); -- => [0.5, -1, 1.5] float
SELECT VEC_SCALE(ARRAY[1.5, 2.5], 2); -- => [3, 5] double
SELECT VEC_SCALE(ARRAY[1E0], CAST(NULL AS INT)); -- => null double
SELECT VEC_SCALE(CAST(NULL AS ARRAY<FLOAT>), 2); -- => null float
