// Package slotgraph scores raw rows with a native export. It links the export's static library into the program.
package slotgraph

/*
#cgo CFLAGS: -I${SRCDIR}/../include
#cgo LDFLAGS: ${SRCDIR}/../lib/libslotgraph.a -lstdc++ -lm
#include <stdlib.h>
#include "slotgraph.h"

// Go may not pass C a struct that points into Go's memory, so these make the rows.
static slotgraph_rows json_rows(_GoString_ json) {
  return (slotgraph_rows){.json = _GoStringLen(json) ? _GoStringPtr(json) : "", .json_bytes = _GoStringLen(json)};
}

static const slotgraph_result* score(slotgraph_model* model, _GoString_ json) {
  const slotgraph_rows rows = json_rows(json);
  return slotgraph_score(model, &rows);
}

static const slotgraph_result* rank(slotgraph_model* model, _GoString_ context, _GoString_ candidates) {
  const slotgraph_rows shared = json_rows(context), rows = json_rows(candidates);
  return slotgraph_rank(model, &shared, &rows);
}

static const slotgraph_result* observe(slotgraph_model* model, _GoString_ json) {
  const slotgraph_rows rows = json_rows(json);
  return slotgraph_observe(model, &rows);
}
*/
import "C"

import (
	"sync"
	"unsafe"
)

// Error is a refusal. Status is a slotgraph_status of slotgraph.h, and Message names the row, the column and the cause.
type Error struct {
	Status  int
	Message string
}

func (e *Error) Error() string { return e.Message }

// Model is an open export. Any number of goroutines may use it. Rows are JSON: an object, or a list of them.
type Model struct {
	closing sync.RWMutex
	open    *C.slotgraph_model
}

func read(result *C.slotgraph_result) ([][]float32, string, error) {
	defer C.slotgraph_free(result)
	text := C.GoString(result.text)
	if result.status != C.SLOTGRAPH_OK {
		return nil, "", &Error{int(result.status), text}
	}
	width := int(result.width)
	all := append([]float32(nil), unsafe.Slice((*float32)(unsafe.Pointer(result.scores)), int(result.rows)*width)...)
	scores := make([][]float32, result.rows)
	for row := range scores {
		scores[row] = all[row*width : (row+1)*width : (row+1)*width]
	}
	return scores, text, nil
}

func (m *Model) call(function func() *C.slotgraph_result) ([][]float32, string, error) {
	m.closing.RLock()
	defer m.closing.RUnlock()
	return read(function())
}

// Open opens the folder that `slotgraph export --to native` wrote.
func Open(folder string) (*Model, error) {
	path := C.CString(folder)
	defer C.free(unsafe.Pointer(path))
	var open *C.slotgraph_model
	if _, _, err := read(C.slotgraph_open(path, 0, &open)); err != nil {
		return nil, err
	}
	return &Model{open: open}, nil
}

// Score returns each row's outputs, side by side.
func (m *Model) Score(rows string) ([][]float32, error) {
	scores, _, err := m.call(func() *C.slotgraph_result { return C.score(m.open, rows) })
	return scores, err
}

// Rank scores candidates, in their order. Each gets the values that it leaves out from the context, whose work is done once.
func (m *Model) Rank(context, candidates string) ([][]float32, error) {
	scores, _, err := m.call(func() *C.slotgraph_result { return C.rank(m.open, context, candidates) })
	return scores, err
}

// Observe adds events to the counters and histories, and returns JSON that says how many were counted.
func (m *Model) Observe(events string) (string, error) {
	_, text, err := m.call(func() *C.slotgraph_result { return C.observe(m.open, events) })
	return text, err
}

// Update moves to a delta, or to another whole model. If it fails, the old version stays.
func (m *Model) Update(folder string) error {
	path := C.CString(folder)
	defer C.free(unsafe.Pointer(path))
	_, _, err := m.call(func() *C.slotgraph_result { return C.slotgraph_update(m.open, path) })
	return err
}

// Describe returns JSON with the model's digest, columns, outputs and watermark.
func (m *Model) Describe() (string, error) {
	_, text, err := m.call(func() *C.slotgraph_result { return C.slotgraph_describe(m.open) })
	return text, err
}

// Close waits for the calls in progress, and frees the model.
func (m *Model) Close() {
	m.closing.Lock()
	defer m.closing.Unlock()
	C.slotgraph_close(m.open)
	m.open = nil
}
