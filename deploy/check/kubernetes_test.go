// Package check checks the Kubernetes manifests against the API's types. It is a
// module of its own so that users of Quire's client do not depend on those.
package check

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"sigs.k8s.io/kustomize/api/krusty"
	"sigs.k8s.io/kustomize/kyaml/filesys"
)

// decode refuses unknown kinds, and fields that are unknown, repeated or of the wrong type.
func decode(manifest []byte) (runtime.Object, error) {
	scheme := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(appsv1.AddToScheme, corev1.AddToScheme, networkingv1.AddToScheme, policyv1.AddToScheme)
	if err := groups.AddToScheme(scheme); err != nil {
		return nil, err
	}
	object, _, err := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer().Decode(manifest, nil, nil)
	return object, err
}

// build returns what "kubectl apply -k" would send.
func build(t *testing.T) []runtime.Object {
	t.Helper()
	resources, err := krusty.MakeKustomizer(krusty.MakeDefaultOptions()).Run(filesys.MakeFsOnDisk(), "../kubernetes")
	if err != nil {
		t.Fatal(err)
	}
	var objects []runtime.Object
	for _, resource := range resources.Resources() {
		object, err := decode([]byte(resource.MustYaml()))
		if err != nil {
			t.Fatalf("%s: %v", resource.CurId(), err)
		}
		objects = append(objects, object)
	}
	return objects
}

func find[T metav1.Object](t *testing.T, objects []runtime.Object, name string) T {
	t.Helper()
	var none T
	for _, object := range objects {
		if typed, ok := object.(T); ok && typed.GetName() == name {
			return typed
		}
	}
	t.Fatalf("no %T is named %s", none, name)
	return none
}

func TestMistakesAreRefused(t *testing.T) {
	const head = "apiVersion: apps/v1\nkind: Deployment\n"
	if _, err := decode([]byte(head + "spec: {replicas: 1}")); err != nil {
		t.Fatal(err)
	}
	for _, spec := range []string{"{replica: 1}", "{Replicas: 1}", "{replicas: one}", "{replicas: 1, replicas: 2}"} {
		if _, err := decode([]byte(head + "spec: " + spec)); err == nil {
			t.Errorf("%s was accepted", spec)
		}
	}
}

func TestEachRoleIsSelectedProbedAndSpread(t *testing.T) {
	objects := build(t)
	metastore := find[*appsv1.StatefulSet](t, objects, "metastore").Spec
	bookie := find[*appsv1.StatefulSet](t, objects, "bookie").Spec
	broker := find[*appsv1.Deployment](t, objects, "broker").Spec
	pods := map[string]corev1.PodTemplateSpec{"metastore": metastore.Template, "bookie": bookie.Template, "broker": broker.Template}
	owners := map[string]*metav1.LabelSelector{"metastore": metastore.Selector, "bookie": bookie.Selector, "broker": broker.Selector}

	for role, pod := range pods {
		t.Run(role, func(t *testing.T) {
			service := find[*corev1.Service](t, objects, role).Spec
			budget := find[*policyv1.PodDisruptionBudget](t, objects, role).Spec
			if budget.MaxUnavailable.String() != "1" {
				t.Errorf("the budget lets %s go at once", budget.MaxUnavailable)
			}
			if len(pod.Spec.TopologySpreadConstraints) == 0 {
				t.Error("it is not spread")
			}
			selectors := []*metav1.LabelSelector{owners[role], budget.Selector, {MatchLabels: service.Selector}}
			for _, spread := range pod.Spec.TopologySpreadConstraints {
				selectors = append(selectors, spread.LabelSelector)
			}
			if affinity := pod.Spec.Affinity; affinity != nil {
				selectors = append(selectors, affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution[0].LabelSelector)
			}
			for _, s := range selectors {
				selector, err := metav1.LabelSelectorAsSelector(s)
				if err != nil {
					t.Fatal(err)
				}
				for other, otherPod := range pods {
					if got := selector.Matches(labels.Set(otherPod.Labels)); got != (other == role) {
						t.Errorf("that %s selects %s is %t", selector, other, got)
					}
				}
			}

			container := pod.Spec.Containers[0]
			ports := map[string]int32{}
			for _, port := range container.Ports {
				ports[port.Name] = port.ContainerPort
			}
			if listen := fmt.Sprint("--listen=:", ports[service.Ports[0].TargetPort.String()]); !slices.Contains(container.Args, listen) {
				t.Errorf("the service needs %s, and the arguments are %v", listen, container.Args)
			}
			settings := find[*corev1.ConfigMap](t, objects, container.EnvFrom[0].ConfigMapRef.Name).Data
			secret, mount := pod.Spec.Volumes[0], container.VolumeMounts[len(container.VolumeMounts)-1]
			if mount.Name != secret.Name || mount.MountPath != settings["QUIRE_TLS_DIR"] || *secret.Secret.DefaultMode != 0o440 ||
				*pod.Spec.SecurityContext.FSGroup != *pod.Spec.SecurityContext.RunAsGroup {
				t.Errorf("it cannot read its certificates, with %v at %v", secret, mount)
			}
			http := settings["QUIRE_HTTP"]
			for _, probe := range []*corev1.Probe{container.StartupProbe, container.LivenessProbe, container.ReadinessProbe} {
				if probe == nil || fmt.Sprint(":", ports[probe.HTTPGet.Port.String()]) != http || probe.HTTPGet.Scheme != corev1.URISchemeHTTPS {
					t.Errorf("a probe is missing, or is not of %s: %v", http, probe)
				}
			}
		})
	}
}

func TestSettingsNameEveryMetastorePod(t *testing.T) {
	objects := build(t)
	set := find[*appsv1.StatefulSet](t, objects, "metastore")
	service := find[*corev1.Service](t, objects, set.Spec.ServiceName)
	if service.Spec.ClusterIP != corev1.ClusterIPNone || !service.Spec.PublishNotReadyAddresses {
		t.Error("pods have no names until they are ready, which they need the names for")
	}
	var addrs, peers []string
	for i := range *set.Spec.Replicas {
		pod := fmt.Sprint(set.Name, "-", i)
		addr := fmt.Sprintf("%s.%s:%d", pod, service.Name, service.Spec.Ports[0].Port)
		addrs, peers = append(addrs, addr), append(peers, pod+"="+addr)
	}
	settings := find[*corev1.ConfigMap](t, objects, set.Spec.Template.Spec.Containers[0].EnvFrom[0].ConfigMapRef.Name).Data
	for name, items := range map[string][]string{"QUIRE_METASTORE": addrs, "QUIRE_PEERS": peers} {
		if want := strings.Join(items, ","); settings[name] != want {
			t.Errorf("%s is %s, want %s", name, settings[name], want)
		}
	}
}
