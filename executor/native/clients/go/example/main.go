// Scores each line of JSON on standard input, with each export that it is given in turn. See ../../README.md for how to run it.
package main

import (
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"slotgraph"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	lines := strings.Split(strings.TrimSpace(string(must(io.ReadAll(os.Stdin)))), "\n")
	for _, folder := range os.Args[1:] {
		model := must(slotgraph.Open(folder))
		for _, scores := range must(model.Score("[" + strings.Join(lines, ",") + "]")) {
			fmt.Println(strings.ReplaceAll(strings.Trim(fmt.Sprint(scores), "[]"), " ", "\t"))
		}
		model.Close()
	}
}
