package org.flinkgpu.arrow;

/**
 * Where a batch's buffers lie in its memory, depth first as in Arrow's IPC format.
 *
 * @param rows the number of rows
 * @param nodes a length and a NULL count for each column and nested column
 * @param buffers an offset and a size for each buffer
 */
public record BatchLayout(int rows, int[] nodes, int[] buffers) {}
